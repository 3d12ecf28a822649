"""NumPy's evenly spaced numbers between traced ends, and its matrix of powers."""

import operator
from typing import Any

import numpy as np

from gradserve.tracing.rules.copies import astype, check_device, copied
from gradserve.tracing.rules.creation import filled
from gradserve.tracing.steps import lift, operands, rule_for
from gradserve_core.dtypes import promote
from gradserve_core.errors import TraceError


@rule_for(np.linspace)
def _linspace(
    start: Any,
    stop: Any,
    num: int = 50,
    endpoint: bool = True,
    retstep: bool = False,
    dtype: Any = None,
    axis: int = 0,
    *,
    device: Any = None,
) -> Any:
    check_device(device)
    if (num := operator.index(num)) < 0:
        raise ValueError(f"Number of samples, {num}, must be non-negative.")
    ends, own = operands(start, stop)
    first, last = (astype(each, promote(own, 1.0)) for each in ends)
    intervals = num - 1 if endpoint else num
    stride = (last - first) / max(intervals, 1)
    points = np.arange(num, dtype=first.dtype).reshape(num, *[1] * stride.ndim) * stride + first
    if endpoint and num > 1:
        points[-1] = last
    if dtype is not None:
        points = astype(np.floor(points) if np.dtype(dtype).kind in "iu" else points, dtype)
    result = copied(np.moveaxis(points, 0, axis))
    return (result, stride if intervals > 0 else np.nan) if retstep else result


@rule_for(np.logspace)
def _logspace(
    start: Any,
    stop: Any,
    num: int = 50,
    endpoint: bool = True,
    base: Any = 10.0,
    dtype: Any = None,
    axis: int = 0,
) -> Any:
    if np.ndim(base):
        start, stop, base = np.broadcast_arrays(lift(start), stop, base)
    powers = np.moveaxis(base ** _linspace(start, stop, num, endpoint), 0, axis)
    return copied(powers if dtype is None else astype(powers, dtype))


@rule_for(np.geomspace)
def _geomspace(
    start: Any, stop: Any, num: int = 50, endpoint: bool = True, dtype: Any = None, axis: int = 0
) -> Any:
    ends = lift(start), lift(stop)
    own = promote(*(each.dtype for each in ends), np.dtype(dtype))
    if own.kind == "c":
        detail = "np.geomspace cannot be traced for complex numbers"
        raise TraceError(f"{detail}; write np.exp(np.linspace(np.log(start), np.log(stop), num))")
    first, last = (astype(each, promote(own, 1.0)) for each in ends)
    sign: Any = astype(np.where(first < 0, -1, 1), first.dtype)
    points = sign * _logspace(np.log10(first * sign), np.log10(last * sign), num, endpoint)
    points[:1] = first
    if endpoint and num > 1:
        points[-1] = last
    return astype(np.moveaxis(points, 0, axis), points.dtype if dtype is None else dtype)


@rule_for(np.vander)
def _vander(x: Any, N: int | None = None, increasing: bool = False) -> Any:  # noqa: N803
    if (x := lift(x)).ndim != 1:
        raise ValueError("x must be a one-dimensional array or sequence.")
    factors = filled((len(x), len(x) if N is None else N), 1, np.promote_types(x.dtype, int))
    factors[:, 1:] = x[:, None]
    powers = np.cumprod(factors, axis=1)
    return powers if increasing else copied(powers[:, ::-1], "C")
