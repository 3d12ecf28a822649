"""Converts elements in Numba kernels to and from the wider types that they compute in.

Numba has no 16-bit floats, so those pass as their bits: float16 as int16, bfloat16 as uint16.
"""

from collections.abc import Callable
from typing import Any

import numpy as np
from numba import types

from gradserve_core.dtypes import BFLOAT16, DType
from gradserve_kernels.runtime.cpu.threads import implements, kernel
from gradserve_kernels.runtime.job import Array

_BITS = {np.dtype("f2"): np.dtype("i2"), BFLOAT16: np.dtype("u2")}


def flat(array: Array) -> Array:
    """Returns a C-ordered array as a kernel takes it: flat, with 16-bit floats as their bits."""
    return array.reshape(-1).view(_BITS.get(array.dtype, array.dtype))


def flat_input(array: Array) -> Array:
    """Returns a flat, read-only view, since Numba compiles anew for each mix of writable inputs."""
    view = flat(array)
    view.flags.writeable = False
    return view


def wide_dtype(dtype: DType) -> DType:
    # Integers widen to unsigned, because they must wrap and signed overflow is undefined.
    return np.dtype({"i": "u8", "c": "c16"}.get(dtype.kind, "f8"))


def widen(value: Any) -> Any:
    """Converts an element to its wide dtype. It can be called only inside a kernel."""
    raise NotImplementedError


def narrow(value: Any, array: Array) -> Any:
    """Converts a wide value for storing in `array`. It can be called only inside a kernel."""
    raise NotImplementedError


@kernel
def times(a: Any, b: Any) -> Any:
    """Multiplies, but gives zero if either factor is zero, even if the other has overflowed."""
    product = a * b
    if product != product and (a == 0 or b == 0):
        return a if a == 0 else b
    return product


@implements(widen)
def _widen(value: Any) -> Callable[[Any], Any]:
    if value == types.int16:
        return lambda value: _from_half_bits(value)
    if value == types.uint16:
        return lambda value: np.float64(np.uint32(value << 16).view(np.float32))
    if isinstance(value, types.Integer):
        return lambda value: np.uint64(value)
    if isinstance(value, types.Complex):
        return lambda value: np.complex128(value)
    return lambda value: np.float64(value)


@implements(narrow)
def _narrow(value: Any, array: Any) -> Callable[[Any, Any], Any]:
    if array.dtype == types.int16:
        return lambda value, array: _to_half_bits(value)
    if array.dtype == types.uint16:
        return lambda value, array: _to_bfloat_bits(value)
    return lambda value, array: value


@kernel
def _from_half_bits(bits: Any) -> Any:
    magnitude = np.int64(bits) & 0x7FFF
    # Move the fields to a double's places and rebias; an exponent of all ones stays so.
    bias = 0x7E0 if magnitude >= 0x7C00 else 1023 - 15
    normal = np.int64((magnitude << 42) + (bias << 52)).view(np.float64)
    value = normal if magnitude >= 0x400 else magnitude * 2.0**-24
    return -value if bits < 0 else value


@kernel
def _to_half_bits(value: Any) -> Any:
    word = np.float64(value).view(np.int64)
    size, magnitude = abs(value), word & 0x7FFFFFFFFFFFFFFF
    if size < 2.0**-14:
        # The sum's last bit is worth the least subnormal float16, so adding does the rounding.
        bits = np.float64(size + 2.0**28).view(np.int64) & 0x7FF
    elif size < 65520:
        bits = (magnitude + (1 << 41) - 1 + (magnitude >> 42 & 1) >> 42) - (1023 - 15 << 10)
    else:
        bits = np.int64(0x7C00 if size == size else 0x7E00)
    return np.int16(bits | word >> 48 & 0x8000)


@kernel
def _to_bfloat_bits(value: Any) -> Any:
    word = np.int64(np.float32(value).view(np.uint32))
    return np.uint16(word + 0x7FFF + (word >> 16 & 1) >> 16 if value == value else 0x7FC0)
