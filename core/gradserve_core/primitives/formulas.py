"""Elementwise functions that NumPy lacks. The kernels' functions.cuh has them for CUDA."""

from typing import Any

import numpy as np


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


def _is_normal(x: Any) -> Any:
    size = np.abs(x)
    return (size >= np.finfo(x.dtype).smallest_normal) & (size < np.inf)
