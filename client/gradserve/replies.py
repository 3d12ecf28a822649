"""Reads a msgpack reply as it arrives, so that each tensor's bytes land in their final array.

A reader is a generator. It yields a view for its caller to fill, again and again.
"""

from collections.abc import Generator, Mapping
from typing import Any, TypeAlias, TypeVar

import msgspec
import numpy as np
from numpy.typing import NDArray

from gradserve_core.dtypes import SPELLINGS
from gradserve_core.operands import check_destination

Value = TypeVar("Value")
Reader: TypeAlias = Generator[memoryview, None, Value]

# By marker: how many bytes after it hold a number, or the length of a value of that kind.
_LONG_FORMS = {
    "number": {0xCC: 1, 0xCD: 2, 0xCE: 4, 0xCF: 8},
    "map": {0xDE: 2},
    "list": {0xDC: 2},
    "text": {0xD9: 1},
    "bytes": {0xC4: 1, 0xC5: 2, 0xC6: 4},
}
_SHORT_FORMS = {
    "number": range(0x80),
    "map": range(0x80, 0x90),
    "list": range(0x90, 0xA0),
    "text": range(0xA0, 0xC0),
    "bytes": range(0),
}


def read_tensors(into: Mapping[str, NDArray[Any]]) -> Reader[dict[str, NDArray[Any]]]:
    tensors = {}
    for _ in range((yield from _count("map"))):
        name = yield from _text()
        tensors[name] = yield from _tensor(name, into.get(name))
    return tensors


def _tensor(name: str, destination: NDArray[Any] | None) -> Reader[NDArray[Any]]:
    """The server writes `data` last, so its array is known by then."""
    fields: dict[str, Any] = {}
    for _ in range((yield from _count("map"))):
        key = yield from _text()
        if key == "dtype":
            fields[key] = SPELLINGS[(yield from _text())]
        elif key == "shape":
            fields[key] = ()
            for _ in range((yield from _count("list"))):
                fields[key] += ((yield from _count("number")),)
        elif key == "pad":
            yield from _take((yield from _count("bytes")))
        else:
            shape, dtype = fields["shape"], fields["dtype"]
            array = fields[key] = np.empty(shape, dtype) if destination is None else destination
            check_destination(name, array, shape, dtype)
            if (yield from _count("bytes")) != array.nbytes:
                raise ValueError(f"{name}'s bytes disagree with its shape")
            yield np.asarray(array).reshape(-1).view(np.uint8).data
    tensor: NDArray[Any] = fields["data"]
    return tensor


def _count(kind: str) -> Reader[int]:
    (marker,) = yield from _take(1)
    if marker in _SHORT_FORMS[kind]:
        return marker - _SHORT_FORMS[kind].start
    if marker not in _LONG_FORMS[kind]:
        raise ValueError(f"a msgpack {kind} cannot start with {bytes([marker])!r}")
    return int.from_bytes((yield from _take(_LONG_FORMS[kind][marker])))


def _text() -> Reader[str]:
    return (yield from _take((yield from _count("text")))).decode()


def _take(count: int) -> Reader[bytearray]:
    taken = bytearray(count)
    yield memoryview(taken)
    return taken


class _Tensor(msgspec.Struct):
    dtype: str
    shape: tuple[int, ...]
    data: bytearray


_decoder = msgspec.msgpack.Decoder(dict[str, _Tensor])


def decode_tensors(body: bytearray) -> dict[str, NDArray[Any]]:
    """For a small reply, which is quicker to copy than to read piece by piece."""
    return {
        name: np.frombuffer(tensor.data, SPELLINGS[tensor.dtype]).reshape(tensor.shape)
        for name, tensor in _decoder.decode(body).items()
    }
