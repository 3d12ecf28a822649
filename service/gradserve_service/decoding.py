"""Turns a request's body into an op's arguments. The op itself checks their values."""

import difflib
import math
import re
from typing import Any

import msgspec
import numpy as np
from msgspec import Raw
from numpy.typing import NDArray

from gradserve_core.dtypes import NAMES, SPELLINGS, DType, check_shape, unsupported_dtype
from gradserve_core.errors import InvalidArgumentError, MalformedBodyError, TooLargeError, quote
from gradserve_core.operands import as_arrays, from_numbers
from gradserve_kernels.job import Op
from gradserve_service.encodings import Encoding, Json
from gradserve_service.parameters import parameters_of

TENSOR_LAYOUT = 'a tensor is {"dtype": "float32", "shape": [2, 3], "data": bytes or numbers}'
ABSENT = Raw()


class _TensorMap(msgspec.Struct, forbid_unknown_fields=True):
    dtype: Raw
    data: Raw
    shape: Raw = ABSENT
    pad: Raw = ABSENT


class RequestDecoder:
    """Fields are first only located, so that an error has a name and a size is known in time."""

    def __init__(self, op: Op, most_plain_bytes: int) -> None:
        self._op = op.name
        self._most_plain_bytes = most_plain_bytes
        self._parameters = parameters_of(op)
        self._tensors = {name for name, each in self._parameters.items() if each.is_tensor}
        fields = [(name, Raw, ABSENT) for name in self._parameters]
        self._envelope = msgspec.defstruct(op.name, fields, forbid_unknown_fields=True)

    def decode(self, body: memoryview, encoding: Encoding) -> dict[str, Any]:
        reader = _FieldReader(encoding, self._most_plain_bytes)
        arguments: dict[str, Any] = {}
        for name, raw in self._locate(body, encoding).items():
            if len(raw):
                is_map = name in self._tensors and encoding.is_map(raw)
                arguments[name] = reader.tensor(name, raw) if is_map else reader.plain(name, raw)
            if self._parameters[name].required and arguments.get(name) is None:
                raise InvalidArgumentError(f"{name} is required", name)
        tensors = {
            name: value
            for name, value in arguments.items()
            if name in self._tensors and value is not None
        }
        # Only out's shape counts, so it lends its dtype to nothing.
        out = {"out": tensors.pop("out")} if "out" in tensors else {}
        return arguments | as_arrays(tensors) | as_arrays(out)

    def _locate(self, body: memoryview, encoding: Encoding) -> dict[str, Raw]:
        try:
            return msgspec.structs.asdict(encoding.decode(body, self._envelope))
        except (msgspec.DecodeError, UnicodeError, RecursionError) as error:
            if unknown := re.fullmatch(r"Object contains unknown field `(.*)`", str(error), re.S):
                raise self._unknown(unknown[1][:80]) from error
            cause = "it nests too deeply" if isinstance(error, RecursionError) else error
            detail = f"the body must be one {encoding.name} map of arguments: {cause}"
            if isinstance(encoding, Json) and re.search(rb'[^"](NaN|Infinity)', body):
                detail += '; write non-finite numbers in quotes: "NaN", "Infinity", "-Infinity"'
            raise MalformedBodyError(detail) from error

    def _unknown(self, name: str) -> InvalidArgumentError:
        close = difflib.get_close_matches(name, self._parameters, 1, 0.8)
        hint = f"did you mean {close[0]}?" if close else f"it takes {', '.join(self._parameters)}"
        return InvalidArgumentError(f"{self._op} has no argument {quote(name)}; {hint}", name)


class _FieldReader:
    """Reads one request's fields. All but tensors' bytes become Python objects, and are limited."""

    def __init__(self, encoding: Encoding, most_plain_bytes: int) -> None:
        self._encoding = encoding
        self._limit = self._left = most_plain_bytes

    def plain(self, field: str, raw: Raw, kind: Any = Any, part: str = "") -> Any:
        self._left -= len(raw)
        if self._left < 0:
            detail = f"number lists may take {self._limit:,} bytes in all; send {field} as bytes"
            raise TooLargeError(detail, field)
        return self._decode(field, raw, kind, part)

    def tensor(self, field: str, raw: Raw) -> NDArray[Any]:
        parts: _TensorMap = self._decode(field, raw, _TensorMap, "")
        dtype = _dtype_named(field, self.plain(field, parts.dtype, str, "'s dtype"))
        shape = self.plain(field, parts.shape, list[int], "'s shape") if len(parts.shape) else None
        if self._encoding.is_bytes(parts.data):
            if shape is None:
                raise InvalidArgumentError(f"{field} has no shape; {TENSOR_LAYOUT}", field)
            return _view_tensor(
                field, dtype, shape, self._decode(field, parts.data, memoryview, "")
            )
        array = from_numbers(field, self.plain(field, parts.data), dtype)
        if shape is None or (wanted := check_shape(field, shape)) == array.shape:
            return array
        if array.size != math.prod(wanted) or array.ndim > 1:
            detail = f"{field}'s data has shape {list(array.shape)}, which does not fill {shape}"
            raise InvalidArgumentError(detail, field)
        return array.reshape(wanted)

    def _decode(self, field: str, raw: Raw, kind: Any, part: str) -> Any:
        try:
            return self._encoding.decode(raw, kind)
        except (msgspec.DecodeError, UnicodeError, RecursionError, TypeError) as error:
            detail = f"{field}{part} cannot be read: {str(error)[:120]}"
            hint = "" if kind is Any else f"; {TENSOR_LAYOUT}"
            raise InvalidArgumentError(detail + hint, field) from error


def _dtype_named(field: str, name: str) -> DType:
    if name not in SPELLINGS:
        raise unsupported_dtype(field, name)
    return SPELLINGS[name]


def _view_tensor(field: str, dtype: DType, shape: list[int], data: memoryview) -> NDArray[Any]:
    """An array over `data`, which need not be aligned."""
    needed = math.prod(check_shape(field, shape)) * dtype.itemsize
    if needed != len(data):
        detail = f"{field} has {len(data):,} bytes, but {NAMES[dtype]} {shape} takes {needed:,}"
        raise InvalidArgumentError(detail, field)
    return np.frombuffer(data, dtype).reshape(shape)
