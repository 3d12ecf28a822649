"""NumPy's norms, as steps."""

import math
from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_tuple

from gradserve.tracing.rules.reductions import reduction
from gradserve.tracing.steps import rule_for
from gradserve.tracing.values import Traced
from gradserve_core.errors import TraceError


@rule_for(np.linalg.vector_norm)
def _vector_norm(x: Any, *, axis: Any = None, keepdims: bool = False, ord: float = 2) -> Traced:
    if isinstance(ord, str):
        raise ValueError(f"a vector has no norm of order {ord!r}")
    x = np.abs(x) if x.dtype.kind == "c" else x
    return reduction("p_norm", x, axis, keepdims, porder=float(ord))


@rule_for(np.linalg.norm)
def _norm(x: Any, ord: Any = None, axis: Any = None, keepdims: bool = False) -> Any:
    axes = tuple(range(x.ndim)) if axis is None else normalize_axis_tuple(axis, x.ndim)
    if len(axes) == 1 or (ord is None and axis is None):
        return _vector_norm(x, axis=axes, keepdims=keepdims, ord=2 if ord is None else ord)
    if len(axes) != 2:
        raise ValueError(f"np.linalg.norm takes one axis or two, not {len(axes)}")
    if ord in (None, "fro"):
        return reduction("frobenius_norm", np.abs(x) if x.dtype.kind == "c" else x, axes, keepdims)
    if ord not in (1, -1, math.inf, -math.inf):
        raise TraceError(f"np.linalg.norm of a matrix cannot be traced with ord={ord!r}")
    sums = _vector_norm(x, axis=axes[math.isinf(ord)], keepdims=True, ord=1)
    return reduction("amax" if ord > 0 else "amin", sums, axes, keepdims)
