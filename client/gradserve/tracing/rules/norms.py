"""NumPy's norms and condition numbers, as steps."""

import math
from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_tuple

from gradserve.tracing.rules import linalg
from gradserve.tracing.rules.products import permuted, reshaped
from gradserve.tracing.rules.reductions import reduction
from gradserve.tracing.steps import lift, rule_for
from gradserve.tracing.values import Traced


@rule_for(np.linalg.vector_norm)
def _vector_norm(x: Any, /, *, axis: Any = None, keepdims: bool = False, ord: float = 2) -> Traced:
    if isinstance(ord, str):
        raise ValueError(f"a vector has no norm of order {ord!r}")
    x = lift(x)
    x = np.abs(x) if x.dtype.kind == "c" else x
    return reduction("p_norm", x, axis, keepdims, porder=float(ord))


@rule_for(np.linalg.norm)
def norm(x: Any, ord: Any = None, axis: Any = None, keepdims: bool = False) -> Any:
    x = lift(x)
    axes = tuple(range(x.ndim)) if axis is None else normalize_axis_tuple(axis, x.ndim)
    if len(axes) == 1 or (ord is None and axis is None):
        return _vector_norm(x, axis=axes, keepdims=keepdims, ord=2 if ord is None else ord)
    if len(axes) != 2:
        raise ValueError(f"np.linalg.norm takes one axis or two, not {len(axes)}")
    if ord in (None, "fro", "f"):
        return reduction("frobenius_norm", np.abs(x) if x.dtype.kind == "c" else x, axes, keepdims)
    others = [each for each in range(x.ndim) if each not in axes]
    if ord in (2, -2, "nuc"):
        sizes = linalg.singular_values(permuted(x, [*others, *axes]))
    elif ord in (1, -1, math.inf, -math.inf):
        order = [*others, *(axes if math.isinf(ord) else axes[::-1])]
        sizes = _vector_norm(permuted(x, order), axis=-1, ord=1)
    else:
        raise ValueError(f"a matrix has no norm of order {ord!r}")
    # The largest of no sizes is 0, as their sum is.
    is_sum = ord == "nuc" or (ord > 0 and not sizes.shape[-1])
    found = reduction("sum" if is_sum else "amax" if ord > 0 else "amin", sizes, -1, False)
    kept = [1 if each in axes else size for each, size in enumerate(x.shape)]
    return reshaped(found, kept) if keepdims else found


@rule_for(np.linalg.matrix_norm)
def _matrix_norm(x: Any, /, *, keepdims: bool = False, ord: Any = "fro") -> Any:
    return norm(x, ord, (-2, -1), keepdims)


@rule_for(np.linalg.cond)
def _cond(x: Any, p: Any = None) -> Any:
    x = linalg.matrices("np.linalg.cond", x, is_square=p not in (None, 2, -2))
    if 0 in x.shape[-2:]:
        raise np.linalg.LinAlgError("cond is not defined on empty arrays")
    if p in (None, 2, -2):
        values = linalg.singular_values(x)
        largest, least = values[..., 0], values[..., -1]
        is_infinite, found = largest == 0, least / largest if p == -2 else largest / least
    else:
        # A singular matrix is no error here, so the identity is inverted in its place.
        is_infinite = linalg.slogdet(x).sign == 0
        ones = linalg.identity(x.shape[-1], x.dtype)
        inverse = linalg.inv(np.where(is_infinite[..., None, None], ones, x))
        found = _matrix_norm(x, ord=p) * _matrix_norm(inverse, ord=p)
    return np.where(is_infinite, math.inf, found)[()]
