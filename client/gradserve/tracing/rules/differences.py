"""NumPy's differences of neighbouring elements, as steps."""

from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_index

from gradserve.tracing.rules.copies import astype, check_cast
from gradserve.tracing.rules.joining import concatenate
from gradserve.tracing.rules.shapes import along, reshaped, spread
from gradserve.tracing.steps import lift, rule_for


@rule_for(np.diff)
def _diff(a: Any, n: int = 1, axis: int = -1, prepend: Any = None, append: Any = None) -> Any:
    a = lift(a)
    if n < 0:
        raise ValueError(f"order must be non-negative but got {n}")
    axis = normalize_axis_index(axis, a.ndim)
    if n and (prepend is not None or append is not None):
        end = (*a.shape[:axis], 1, *a.shape[axis + 1 :])
        parts = [lift(each) for each in (prepend, a, append) if each is not None]
        a = concatenate([each if each.ndim else spread(each, end) for each in parts], axis)
    for _ in range(n):
        later, earlier = a[along(axis, slice(1, None))], a[along(axis, slice(-1))]
        a = later != earlier if a.dtype == bool else later - earlier
    return a


@rule_for(np.ediff1d)
def _ediff1d(ary: Any, to_end: Any = None, to_begin: Any = None) -> Any:
    x = reshaped(x := lift(ary), (x.size,))
    parts = [lift(each) for each in (to_begin, x[1:] - x[:-1], to_end) if each is not None]
    for part in parts:
        check_cast(part.dtype, x.dtype, "same_kind")
    return concatenate([astype(part, x.dtype, copy=False) for part in parts], None)
