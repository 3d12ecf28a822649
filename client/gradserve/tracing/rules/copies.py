"""NumPy's copies and conversions, as steps."""

from typing import Any

import numpy as np

from gradserve.tracing.steps import (
    converted,
    lift,
    rule_for,
    weak_if_all_are,
)
from gradserve.tracing.values import RULES, Traced, is_scalar


@rule_for(np.positive)
def _same(x: Any) -> Traced:
    x = lift(x)
    return weak_if_all_are(Traced(x.trace, x.name, x.shape, x.dtype), [x])


RULES[np.copy] = lambda a: _same(a).as_array()
RULES["copy"] = lambda a: _same(a).as_array(not is_scalar(a))


@rule_for(np.astype)
def astype(value: Any, dtype: Any, *, copy: bool = True) -> Traced:
    x, dtype = lift(value), np.dtype(dtype)
    if dtype == x.dtype and not (copy or x.is_weak):
        return x
    return converted(x, dtype).as_array(not is_scalar(value))
