"""NumPy's cumulative functions, as steps."""

from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_index

from gradserve.tracing.rules.copies import astype
from gradserve.tracing.steps import lift, step
from gradserve.tracing.values import RULES, Traced


def scan(op: str, x: Any, axis: int | None, **options: Any) -> Traced:
    x = lift(x)
    x = x.ravel() if axis is None or not x.ndim else x
    return step(op, {"x": x}, axis=normalize_axis_index(axis or 0, x.ndim), **options)


def _cumulative(op: str) -> Any:
    def rule(a: Any, axis: Any = None, dtype: Any = None) -> Traced:
        result = scan(op, a if dtype is None else astype(a, dtype), axis)
        return result if dtype is None else astype(result, dtype, copy=False)

    return rule


RULES[np.cumsum], RULES[np.cumprod] = _cumulative("cumsum"), _cumulative("cumprod")
