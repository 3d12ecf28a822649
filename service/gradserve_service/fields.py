"""Reads the fields of one request: options, and tensors in any of their forms."""

import math
from collections.abc import Callable, Mapping
from typing import Any

import msgspec
import numpy as np
from msgspec import Raw
from numpy.typing import NDArray

from gradserve_core.dtypes import NAMES, SPELLINGS, DType, check_shape, unsupported_dtype, widest
from gradserve_core.errors import InvalidArgumentError, TooLargeError
from gradserve_kernels.job import Array
from gradserve_service.encodings import Encoding, Json
from gradserve_service.values import (
    MOST_IN_PROCESS,
    TENSOR_LAYOUT,
    UNREADABLE,
    decode_field,
    read_numbers,
)

ABSENT = Raw()


class _TensorMap(msgspec.Struct, forbid_unknown_fields=True):
    dtype: Raw = ABSENT
    shape: Raw = ABSENT
    data: Raw = ABSENT
    pad: Raw = ABSENT
    # What a reply says of a ref may be sent back whole.
    ref: Raw = ABSENT
    expires_in: Raw = ABSENT


class FieldReader:
    """All but tensors' raw bytes become Python objects on the way, so those are limited.

    `find` gives the resident tensor for a ref, and takes the field's name for its error.
    """

    def __init__(
        self, body: memoryview, encoding: Encoding, limit: int, find: Callable[[str, str], Array]
    ) -> None:
        if encoding.has_more_plain_bytes(body, limit + MOST_IN_PROCESS):
            raise _too_many_numbers(limit)
        self.encoding, self._find = encoding, find
        self._limit = self._left = limit
        # By id.
        self.residents: set[int] = set()
        self.decoded_bytes = 0

    def entries(self, field: str, raw: Raw) -> dict[str, Raw]:
        try:
            entries: dict[str, Raw] = self.encoding.decode(raw, dict[str, Raw])
        except UNREADABLE as error:
            raise InvalidArgumentError(f"{field} must map names to tensors", field) from error
        return entries

    def option(self, field: str, raw: Raw, kind: Any = Any, part: str = "") -> Any:
        if len(raw) > MOST_IN_PROCESS:
            detail = f"{field}{part} has {len(raw):,} bytes; the most is {MOST_IN_PROCESS:,}"
            raise TooLargeError(detail, field)
        return decode_field(self.encoding, field, raw, kind, part)

    def tensors(self, given: Mapping[str, Raw]) -> dict[str, NDArray[Any]]:
        """Bare numbers take the widest dtype of the typed tensors but `indices` and `out`."""
        tensors, bare = {}, {}
        for name, raw in given.items():
            if (form := self.encoding.form(raw)) == "map":
                tensors[name] = self._typed(name, raw)
            elif form == "plain":
                bare[name] = raw
            else:
                what = "bare bytes" if form == "bytes" else "a msgpack extension, as flax writes"
                raise InvalidArgumentError(f"{name} is {what}; {TENSOR_LAYOUT}", name)
        lenders = [a.dtype for name, a in tensors.items() if name not in ("indices", "out")]
        shared = widest(lenders)
        for name, raw in bare.items():
            dtype = {"indices": np.dtype("i8"), "out": np.dtype("f8")}.get(name, shared)
            tensors[name] = self._numbers(name, raw, dtype)
        return tensors

    def _typed(self, field: str, raw: Raw) -> NDArray[Any]:
        parts: _TensorMap = decode_field(self.encoding, field, raw, _TensorMap)
        name = self.option(field, parts.dtype, str, "'s dtype") if len(parts.dtype) else None
        if name is not None and name not in SPELLINGS:
            raise unsupported_dtype(field, name)
        shape = self.option(field, parts.shape, list[int], "'s shape") if len(parts.shape) else None
        if len(parts.ref) and not len(parts.data):
            return self._resident(field, self.option(field, parts.ref, str, "'s ref"), name, shape)
        if name is None or not len(parts.data) or len(parts.ref) or len(parts.expires_in):
            fault = "has no dtype" if name is None else "needs either data or a ref"
            raise InvalidArgumentError(f"{field} {fault}; {TENSOR_LAYOUT}", field)
        dtype = SPELLINGS[name]
        if dtype.kind == "c" and isinstance(self.encoding, Json):
            raise InvalidArgumentError("JSON carries no complex tensors; use msgpack", field)
        if self.encoding.form(parts.data) == "bytes":
            if shape is None:
                raise InvalidArgumentError(f"{field} has no shape; {TENSOR_LAYOUT}", field)
            return _view(field, dtype, shape, self.encoding.decode(parts.data, memoryview))
        array = self._numbers(field, parts.data, dtype)
        if shape is None or (wanted := check_shape(field, shape)) == array.shape:
            return array
        if array.size != math.prod(wanted) or array.ndim > 1:
            detail = f"{field}'s data has shape {list(array.shape)}, which does not fill {shape}"
            raise InvalidArgumentError(detail, field)
        return array.reshape(wanted)

    def _numbers(self, field: str, raw: Raw, dtype: DType) -> NDArray[Any]:
        self._left -= len(raw)
        if self._left < 0:
            raise _too_many_numbers(self._limit, field)
        array = read_numbers(self.encoding, field, raw, dtype)
        self.decoded_bytes += array.nbytes
        return array

    def _resident(
        self, field: str, ref: str, dtype: str | None, shape: list[int] | None
    ) -> NDArray[Any]:
        array: NDArray[Any] = self._find(ref, field)
        has_other_dtype = dtype is not None and SPELLINGS[dtype] != array.dtype
        if has_other_dtype or shape not in (None, [*array.shape]):
            detail = f"{field}'s ref is of {NAMES[array.dtype]} {list(array.shape)}; give it alone"
            raise InvalidArgumentError(detail, field)
        self.residents.add(id(array))
        return array


def _too_many_numbers(limit: int, field: str | None = None) -> TooLargeError:
    detail = f"number lists may take {limit:,} bytes in all; send {field or 'tensors'} as bytes"
    return TooLargeError(detail, field)


def _view(field: str, dtype: DType, shape: list[int], data: memoryview) -> NDArray[Any]:
    """An array over `data`, which need not be aligned."""
    needed = math.prod(check_shape(field, shape)) * dtype.itemsize
    if needed != len(data):
        detail = f"{field} has {len(data):,} bytes, but {NAMES[dtype]} {shape} takes {needed:,}"
        raise InvalidArgumentError(detail, field)
    return np.frombuffer(data, dtype).reshape(shape)
