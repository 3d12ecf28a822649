"""NumPy's reductions, and the forms of them that skip NaN, as steps."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_tuple

from gradserve.tracing.rules.copies import astype
from gradserve.tracing.steps import lift, rule_for, step
from gradserve.tracing.values import RULES, Traced
from gradserve_core.dtypes import MASK, DType, has_gradient, promote, real_dtype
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


def widened(x: Any) -> Traced:
    """In float64 or complex128, so that the parts of a statistic neither overflow nor cancel."""
    return astype(x := lift(x), promote(x.dtype, np.dtype("f8")), copy=False)


def floating(dtype: DType) -> DType:
    return promote(dtype, 1.0)


def check_no_out(out: object) -> None:
    if out is not None:
        raise TraceError("an array to write into must be given by name, as out=")


def _given(a: Any, dtype: Any, out: object) -> Traced:
    check_no_out(out)
    return lift(a) if dtype is None else astype(a, dtype, copy=False)


def _mask(x: Traced, where: Any) -> Any:
    return np.broadcast_to(astype(where, MASK, copy=False), x.shape)


def _accumulated(
    op: str,
    a: Any,
    axis: Any = None,
    dtype: Any = None,
    out: None = None,
    keepdims: bool = False,
    initial: Any = None,
    where: Any = True,
) -> Any:
    x: Any = _given(a, dtype, out)
    if where is not True:
        x = np.where(_mask(x, where), x, x.dtype.type(op == "prod"))
    result: Any = reduction(op, x, axis, keepdims)
    if initial is not None:
        first = astype(initial, result.dtype)
        result = result * first if op == "prod" else result + first
    return result if dtype is None else astype(result, dtype, copy=False)


def _extreme(
    op: str,
    a: Any,
    axis: Any = None,
    out: None = None,
    keepdims: bool = False,
    initial: Any = None,
    where: Any = True,
) -> Any:
    x: Any = _given(a, None, out)
    if initial is None:
        if where is not True:
            raise ValueError("a maximum or a minimum needs `initial` to go with `where`")
        return reduction(op, x, axis, keepdims)
    first = astype(initial, x.dtype)
    if not x.size:
        return np.copy(np.broadcast_to(first, reduction("sum", x, axis, keepdims).shape))[()]
    x = x if where is True else np.where(_mask(x, where), x, first)
    return (np.maximum if op == "amax" else np.minimum)(reduction(op, x, axis, keepdims), first)


@rule_for(np.mean)
def _mean(
    a: Any,
    axis: Any = None,
    dtype: Any = None,
    out: None = None,
    keepdims: bool = False,
    *,
    where: Any = True,
) -> Any:
    x = _given(a, dtype, out)
    if where is True:
        result = reduction("mean", x, axis, keepdims)
    else:
        result = _masked_mean(widened(x), _mask(x, where), axis, keepdims)
    return astype(result, floating(x.dtype) if dtype is None else dtype, copy=False)


def _masked_mean(x: Any, mask: Any, axis: Any, keepdims: bool) -> Any:
    total: Any = reduction("sum", np.where(mask, x, 0), axis, keepdims)
    return total / reduction("sum", mask, axis, keepdims)


def _spread(
    op: str,
    a: Any,
    axis: Any = None,
    dtype: Any = None,
    out: None = None,
    ddof: float = 0,
    keepdims: bool = False,
    *,
    where: Any = True,
    mean: Any = None,
    correction: float | None = None,
) -> Any:
    if correction is not None and ddof:
        raise ValueError("ddof and correction cannot both be given")
    x, ddof = _given(a, dtype, out), ddof if correction is None else correction
    if where is True and mean is None:
        return reduction(op, x, axis, keepdims, ddof=float(ddof))
    mask, wide = _mask(x, where), widened(x)
    if mean is None:
        # The mean is rounded, so that of what a rough mean leaves is taken off too.
        wide = wide - _masked_mean(wide, mask, axis, True)
        mean = _masked_mean(wide, mask, axis, True)
    distances: Any = np.where(mask, wide - mean, 0)
    count: Any = reduction("sum", mask, axis, keepdims)
    freedom = np.maximum(count - ddof, 0)
    if op == "var":
        result = reduction("sum", np.abs(distances) ** 2, axis, keepdims) / freedom
    else:
        # As a norm, whose gradient in a constant lane is 0 where a root's would be NaN.
        sizes = np.abs(distances) if x.dtype.kind == "c" else distances
        result = reduction("frobenius_norm", sizes, axis, keepdims) / np.sqrt(freedom)
    return astype(result, real_dtype(floating(x.dtype)), copy=False)


def _logical(
    op: str,
    a: Any,
    axis: Any = None,
    out: None = None,
    keepdims: bool = False,
    *,
    where: Any = True,
) -> Any:
    return _extreme(op, astype(a, MASK, copy=False), axis, out, keepdims, op == "amin", where)


@rule_for(np.ptp)
def _ptp(a: Any, axis: Any = None, out: None = None, keepdims: bool = False) -> Any:
    return _extreme("amax", a, axis, out, keepdims) - _extreme("amin", a, axis, out, keepdims)


@rule_for(np.count_nonzero)
def _count_nonzero(a: Any, axis: Any = None, *, keepdims: bool = False) -> Traced:
    return reduction("sum", astype(a, MASK, copy=False), axis, keepdims)


RULES[np.sum], RULES[np.prod] = partial(_accumulated, "sum"), partial(_accumulated, "prod")
RULES[np.max] = RULES[np.amax] = partial(_extreme, "amax")
RULES[np.min] = RULES[np.amin] = partial(_extreme, "amin")
RULES[np.var], RULES[np.std] = partial(_spread, "var"), partial(_spread, "std")
RULES[np.any], RULES[np.all] = partial(_logical, "amax"), partial(_logical, "amin")


# The forms that skip NaN


def _skipping_nan(function: Callable[..., Any], place_of_where: int) -> Callable[..., Any]:
    def rule(a: Any, *arguments: Any, where: Any = True, **options: Any) -> Any:
        x, where = lift(a), arguments[place_of_where] if arguments[place_of_where:] else where
        if has_gradient(x.dtype):
            where = ~np.isnan(x) & where
        return RULES[function](x, *arguments[:place_of_where], where=where, **options)

    return rule


def _nan_extreme(
    op: str,
    a: Any,
    axis: Any = None,
    out: None = None,
    keepdims: bool = False,
    initial: Any = None,
    where: Any = True,
) -> Any:
    if not has_gradient((x := lift(a)).dtype):
        return _extreme(op, x, axis, out, keepdims, initial, where)
    is_nan = np.isnan(x)
    filled = np.where(is_nan, -math.inf if op == "amax" else math.inf, x)
    result = _extreme(op, filled, axis, out, keepdims, initial, where)
    if initial is not None:
        return result
    return np.where(reduction("amin", is_nan, axis, keepdims), math.nan, result)[()]


for _skipping, _function, _place in [
    (np.nansum, np.sum, 5),
    (np.nanprod, np.prod, 5),
    (np.nanmean, np.mean, 4),
    (np.nanvar, np.var, 5),
    (np.nanstd, np.std, 5),
]:
    RULES[_skipping] = _skipping_nan(_function, _place)  # type: ignore[arg-type]
RULES[np.nanmax], RULES[np.nanmin] = partial(_nan_extreme, "amax"), partial(_nan_extreme, "amin")


# The ufuncs' own reductions


def _reducing(rule: Callable[..., Any]) -> Callable[..., Any]:
    def reduce(array: Any, axis: Any = 0, dtype: Any = None, **options: Any) -> Any:
        result = rule(_given(array, dtype, None), axis, **options)
        return result if dtype is None else astype(result, dtype, copy=False)

    return reduce


def _logsumexp(x: Traced, axis: Any, keepdims: bool = False) -> Traced:
    return reduction("logsumexp", x, axis, keepdims)


RULES[np.logaddexp, "reduce"] = _reducing(_logsumexp)
for _ufunc, _reduction in {
    np.add: np.sum,
    np.multiply: np.prod,
    np.maximum: np.max,
    np.minimum: np.min,
    np.fmax: np.nanmax,
    np.fmin: np.nanmin,
    np.logical_or: np.any,
    np.logical_and: np.all,
}.items():
    RULES[_ufunc, "reduce"] = _reducing(RULES[_reduction])
