"""Elementwise functions that NumPy lacks. The kernels' headers have them for CUDA."""

from collections.abc import Callable
from typing import Any

import ml_dtypes
import numpy as np

MOST_SINC_ORDER = 32
# Unlike np.finfo, it knows bfloat16.
float_limits: Callable[..., Any] = ml_dtypes.finfo


def sigmoid(x: Any) -> Any:
    is_low = x.real < 0
    small = np.exp(np.where(is_low, x, -x))
    return np.where(is_low, small, 1) / (1 + small)


def sigmoid_derivative(x: Any) -> Any:
    small = np.exp(np.where(x.real < 0, x, -x))
    return small / (1 + small) ** 2


def power(x: Any, y: Any) -> Any:
    """An integer's negative power is truncated toward zero."""
    if x.dtype.kind != "i":
        return np.power(x, y)
    return np.where(y < 0, np.where(np.abs(x) == 1, x ** (y & 1), 0), x ** np.maximum(y, 0))


def multiply_ratio(x: Any, y: Any, z: Any) -> Any:
    ratio = y / z
    fits = _is_normal(ratio)
    return x * ratio if fits.all() else np.where(fits, x * ratio, x * y / z)


def multiply_power(x: Any, y: Any, z: Any) -> Any:
    factor = np.power(y, z)
    if factor.dtype.kind == "c" or (fits := _is_normal(factor)).all():
        return x * factor
    half = np.abs(y) ** (z / 2)
    in_halves = x * np.power(np.sign(y), z) * half * half
    return np.where(fits | (y == 0) | ~np.isfinite(y), x * factor, in_halves)


def absorbing_multiply(x: Any, y: Any) -> Any:
    return np.where((x == 0) | (y == 0), 0, x * y)


def times_two_to(x: Any, exponent: Any) -> Any:
    return np.ldexp(x, np.fmin(np.fmax(exponent, -4096), 4096).astype("i4"))


def direction_cosine(x: Any, y: Any) -> Any:
    size = np.maximum(np.abs(x), np.abs(y))
    x, y = (np.where(np.abs(each) == size, np.sign(each), each / size) for each in (x, y))
    return np.where(size == 0, 0, x / np.sqrt(x * x + y * y))


def sin_cos_pi(x: Any) -> tuple[Any, Any]:
    """The sine and cosine of pi x, with exact zeros."""
    rest = x - (whole := np.rint(x))
    sign = np.where(np.rint(whole / 2) * 2 == whole, 1, -1)
    return sign * np.sin(np.pi * rest), sign * np.sin(np.pi * (0.5 - np.abs(rest)))


def by_order(function: Callable[..., Any], most: int) -> Callable[..., Any]:
    """Lets `function(*arrays, order)` take an array of orders. Outside 0 to `most` it gives NaN."""

    def compute(*operands: Any) -> Any:
        orders = np.floor(operands[-1])
        wanted = np.flatnonzero(np.bincount(orders[(orders >= 0) & (orders <= most)].astype(int)))
        *arrays, orders = np.broadcast_arrays(*[x.astype("f8") for x in operands[:-1]], orders)
        result = np.full(orders.shape, np.nan)
        for order in wanted.tolist():
            has_it = orders == order
            result[has_it] = function(*[each[has_it] for each in arrays], order)
        return result.astype(operands[0].dtype)

    return compute


def sinc_derivative(x: Any, order: int) -> Any:
    """Near 0 it sums a Taylor series. Elsewhere it differentiates `sinc(x) x` term by term."""
    angle, (sine, cosine), result = np.pi * x, sin_cos_pi(x), np.zeros_like(x)
    for k in range(order + 1):
        result, sine, cosine = (sine - k * result) / angle, cosine, -sine
    is_near = np.abs(angle) < 2 + order // 2
    near, series = angle[is_near], 0
    term = near ** (order % 2) * (-1) ** ((order + 1) // 2)
    for k in range(order % 2, 24 + 4 * order, 2):
        series, term = series + term / (order + k + 1), term * (-near * near / ((k + 1) * (k + 2)))
    result[is_near] = series
    return result * np.pi**order


def _is_normal(x: Any) -> Any:
    size = np.abs(x)
    return (size >= np.finfo(x.dtype).smallest_normal) & (size < np.inf)
