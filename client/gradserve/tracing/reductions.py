"""NumPy's reductions, norms and scans, as steps."""

import math
from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_index, normalize_axis_tuple

from gradserve.tracing.arithmetic import astype
from gradserve.tracing.steps import lift, rule_for, step
from gradserve.tracing.values import RULES, Traced
from gradserve_core.errors import TraceError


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


def scan(op: str, x: Any, axis: int | None, **options: Any) -> Traced:
    x = lift(x)
    x = x.ravel() if axis is None or not x.ndim else x
    return step(op, {"x": x}, axis=normalize_axis_index(axis or 0, x.ndim), **options)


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


def _spread(op: str) -> Any:
    return lambda a, axis=None, *, ddof=0, keepdims=False: reduction(
        op, a, axis, keepdims, ddof=ddof
    )


RULES[np.var], RULES[np.std] = _spread("var"), _spread("std")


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
