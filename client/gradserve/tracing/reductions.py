"""NumPy's reductions, norms and scans, as steps."""

import math
from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_index, normalize_axis_tuple

from gradserve.tracing.arithmetic import astype
from gradserve.tracing.steps import lift, rule_for, step
from gradserve.tracing.values import RULES, Traced
from gradserve_core.dtypes import DType, promote
from gradserve_core.errors import TraceError


def reduction(op: str, x: Any, axis: Any, keepdims: bool, **options: Any) -> Traced:
    x = lift(x)
    axes = tuple(range(x.ndim)) if axis is None else normalize_axis_tuple(axis, x.ndim)
    if not axes:
        # To NumPy, no axes mean none; on the wire they mean all.
        return reduction(op, x.reshape(*x.shape, 1), -1, False, **options)
    shape = tuple(
        1 if n in axes else size for n, size in enumerate(x.shape) if keepdims or n not in axes
    )
    options |= {"keepdim": True} if keepdims else {}
    return step(op, shape, _result_dtype(op, x.dtype), x=x, axis=axes, **options)


def scan(op: str, x: Any, axis: int | None, **options: Any) -> Traced:
    x = lift(x)
    x = x.ravel() if axis is None or not x.ndim else x
    axis = normalize_axis_index(axis or 0, x.ndim)
    return step(op, x.shape, _result_dtype(op, x.dtype), x=x, axis=axis, **options)


def _result_dtype(op: str, dtype: DType) -> DType:
    if op in ("amax", "amin"):
        return dtype
    keeps_whole = op.removeprefix("cum") in ("sum", "prod") and dtype.kind in "bi"
    return np.dtype("i8") if keeps_whole else promote(dtype, 1.0)


def _accumulating(op: str) -> Any:
    def rule(a: Any, axis: Any = None, dtype: Any = None, *, keepdims: bool = False) -> Traced:
        a = a if dtype is None else astype(a, dtype)
        result = scan(op, a, axis) if op.startswith("cum") else reduction(op, a, axis, keepdims)
        return result if dtype is None else astype(result, dtype, copy=False)

    return rule


def _extreme(op: str) -> Any:
    return lambda a, axis=None, *, keepdims=False: reduction(op, a, axis, keepdims)


for _op in ("sum", "mean", "prod", "cumsum", "cumprod"):
    RULES[getattr(np, _op)] = _accumulating(_op)
RULES[np.max] = RULES[np.amax] = _extreme("amax")
RULES[np.min] = RULES[np.amin] = _extreme("amin")


@rule_for(np.var)
def _var(a: Any, axis: Any = None, *, ddof: float = 0, keepdims: bool = False) -> Any:
    squares = np.abs(a - np.mean(a, axis, keepdims=True)) ** 2
    mean = np.mean(squares, axis, keepdims=keepdims)
    count = _count(a, axis)
    return mean * (count / (count - ddof) if count > ddof else math.inf) if ddof else mean


@rule_for(np.std)
def _std(a: Any, axis: Any = None, *, ddof: float = 0, keepdims: bool = False) -> Any:
    # As a norm, whose gradient in a constant lane is 0 where a square root's would be NaN.
    scale = (count - ddof) ** -0.5 if (count := _count(a, axis)) > ddof else math.inf
    deviations = (a - np.mean(a, axis, keepdims=True)) * scale
    return _vector_norm(deviations, axis=axis, keepdims=keepdims)


def _count(a: Any, axis: Any) -> int:
    axes = range(a.ndim) if axis is None else normalize_axis_tuple(axis, a.ndim)
    return int(math.prod(a.shape[n] for n in axes))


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
