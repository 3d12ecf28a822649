"""NumPy's reductions, as steps."""

from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_tuple

from gradserve.tracing.rules.copies import astype
from gradserve.tracing.steps import lift, step
from gradserve.tracing.values import RULES, Traced


def reduction(op: str, x: Any, axis: Any, keepdims: bool, **options: Any) -> Traced:
    x = lift(x)
    # NumPy's ufuncs reduce a 0-d value along axis 0 or -1, and its statistics refuse to.
    is_lenient = not x.ndim and axis in (0, -1) and op in ("sum", "prod", "amax", "amin")
    axes = (
        tuple(range(x.ndim)) if axis is None or is_lenient else normalize_axis_tuple(axis, x.ndim)
    )
    if not axes:
        # To NumPy, no axes mean none; on the wire they mean all.
        return reduction(op, x.reshape(*x.shape, 1), -1, False, **options)
    return step(op, {"x": x}, axis=axes, **options, **({"keepdims": True} if keepdims else {}))


def _accumulating(op: str) -> Any:
    def rule(a: Any, axis: Any = None, dtype: Any = None, *, keepdims: bool = False) -> Traced:
        a = a if dtype is None else astype(a, dtype)
        result = reduction(op, a, axis, keepdims)
        return result if dtype is None else astype(result, dtype, copy=False)

    return rule


def _extreme(op: str) -> Any:
    return lambda a, axis=None, *, keepdims=False: reduction(op, a, axis, keepdims)


for _op in ("sum", "mean", "prod"):
    RULES[getattr(np, _op)] = _accumulating(_op)
RULES[np.max] = RULES[np.amax] = _extreme("amax")
RULES[np.min] = RULES[np.amin] = _extreme("amin")


def _spread(op: str) -> Any:
    return lambda a, axis=None, *, ddof=0, keepdims=False: reduction(
        op, a, axis, keepdims, ddof=ddof
    )


RULES[np.var], RULES[np.std] = _spread("var"), _spread("std")
