"""The eight dtypes and the limits on a tensor's shape."""

import math
from collections.abc import Sequence
from functools import lru_cache
from typing import Any, NamedTuple, Protocol, TypeAlias

import ml_dtypes
import numpy as np

from gradserve_core.errors import InvalidArgumentError, quote

DType: TypeAlias = np.dtype[Any]
Shape: TypeAlias = tuple[int, ...]

MAX_RANK = 16
BFLOAT16: DType = np.dtype(ml_dtypes.bfloat16)
FLOATS: tuple[DType, ...] = (np.dtype("f2"), BFLOAT16, np.dtype("f4"), np.dtype("f8"))
INTEGERS: tuple[DType, ...] = (np.dtype("i4"), np.dtype("i8"))
COMPLEX: tuple[DType, ...] = (np.dtype("c8"), np.dtype("c16"))
DTYPES = FLOATS + INTEGERS + COMPLEX
# What a comparison gives, and what NumPy squares that to. They exist only inside a program.
MASK: DType = np.dtype(bool)
INT8: DType = np.dtype("i1")

# dtype.name is worked out anew on each use, which shows in a small call.
NAMES = {dtype: dtype.name for dtype in DTYPES}
# bfloat16's type string, "<V2", is that of any two bytes.
SPELLINGS = {name: dtype for dtype, name in NAMES.items()} | {
    dtype.str: dtype for dtype in DTYPES if dtype != BFLOAT16
}


class Tensor(Protocol):
    """Marks an op's tensor arguments. Checks see only this much of them."""

    @property
    def shape(self) -> Shape: ...
    @property
    def dtype(self) -> DType: ...


class TensorType(NamedTuple):
    """A tensor's shape and dtype, without its elements."""

    shape: Shape
    dtype: DType

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def nbytes(self) -> int:
        return self.size * self.dtype.itemsize


def promote(*operands: DType | complex) -> DType:
    """NumPy 2's rule, in which Python numbers are weak. bfloat16 goes as float16 does."""
    keys: list[Any] = [each if isinstance(each, np.dtype) else (type(each),) for each in operands]
    return _promote(*keys)


@lru_cache(maxsize=1024)
def _promote(*operands: DType | tuple[type]) -> DType:
    """A number's type is in a tuple, since `float` itself equals the dtype float64."""
    dtypes = [each for each in operands if isinstance(each, np.dtype)]
    half, is_brain = FLOATS[0], BFLOAT16 in dtypes
    stand_ins: list[Any] = [half if dtype == BFLOAT16 else dtype for dtype in dtypes]
    stand_ins += [each[0](0) for each in operands if not isinstance(each, np.dtype)]
    result: DType = np.result_type(*stand_ins)
    if result == half and is_brain:
        return FLOATS[2] if half in dtypes else BFLOAT16
    return result


def kind_of(dtype: DType) -> str:
    """NumPy's letter for it: b, i, f or c. NumPy itself gives bfloat16 a V."""
    return "f" if dtype.kind == "V" else dtype.kind


def has_gradient(dtype: DType) -> bool:
    return dtype.kind in "fVc"


def real_dtype(dtype: DType) -> DType:
    return np.dtype(f"f{dtype.itemsize // 2}") if dtype.kind == "c" else dtype


def tangent_dtype(dtype: DType) -> DType:
    """The derivatives of 16-bit values are carried in float32."""
    return FLOATS[2] if dtype.itemsize == 2 else dtype


def widest(dtypes: Sequence[DType]) -> DType:
    """The one that bare numbers lose least in. Any float is wider than an integer."""
    return max(dtypes, key=lambda dtype: (dtype.kind != "i", dtype.itemsize), default=FLOATS[-1])


def unsupported_dtype(
    field: str, name: str, supported: Sequence[DType] = DTYPES
) -> InvalidArgumentError:
    choices = ", ".join(NAMES[dtype] for dtype in supported)
    return InvalidArgumentError(f"{field} has dtype {quote(name)}; use one of {choices}", field)


def check_shape(field: str, shape: Sequence[int]) -> Shape:
    """`shape` as a tuple, if an array can have it."""
    if len(shape) > MAX_RANK:
        fault = f"has {len(shape)} axes; the most is {MAX_RANK}"
    elif shape and min(shape) < 0:
        fault = f"has a negative length in {list(shape)}"
    elif 0 in shape and math.prod(length for length in shape if length) >= 2**59:
        # Such a tensor has no bytes, so no size limit stops it, but its strides would overflow.
        fault = f"has lengths {list(shape)} that are too large for any array"
    else:
        return tuple(shape)
    raise InvalidArgumentError(f"{field} {fault}", field)
