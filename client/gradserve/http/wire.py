"""Writes tensors as msgpack without copying their bytes. This module is not public."""

from collections.abc import Iterable, Iterator
from functools import lru_cache
from typing import Any

import msgspec
import numpy as np
from numpy.typing import NDArray

from gradserve_core.dtypes import NAMES, DType, Shape, TensorType
from gradserve_core.errors import TooLargeError
from gradserve_core.options import pack_option

MSGPACK = "application/msgpack"
PROBLEM = "application/problem+json"
# This goes up with each release whose server can do something new. The first release sent none.
PROTOCOL = 2
ALIGNMENT = 16
MOST_TENSOR_BYTES = 2**32 - 1
# The server keeps a donating call's reply for a retry. It may have this many bytes of tensors.
MOST_REPEATED_BYTES = 2**20
# HTTP libraries copy what a socket did not take at once, so they get slices no larger than this.
SLICE_BYTES = 512 * 1024

_pack = msgspec.msgpack.encode


def slices(parts: Iterable[bytes | bytearray | memoryview]) -> Iterator[memoryview]:
    for part in parts:
        view = memoryview(part)
        for start in range(0, len(view), SLICE_BYTES):
            yield view[start : start + SLICE_BYTES]


class Body:
    """Encodes a tensor, or maps of tensors and options. Large tensors stay views in `parts`."""

    def __init__(self, content: Any) -> None:
        self.size = 0
        self.parts: list[bytearray | memoryview] = []
        self._add_value("tensor", content)

    def slices(self) -> Iterator[memoryview]:
        return slices(self.parts)

    def _add_value(self, name: str, value: Any) -> None:
        if isinstance(value, np.ndarray):
            self._add_tensor(name, value)
        elif type(value) is dict:
            is_large = len(value) >= 2**16
            self._add(
                (b"\xdf" if is_large else b"\xde") + len(value).to_bytes(4 if is_large else 2)
            )
            for key, each in value.items():
                self._add(_pack(str(key)))
                self._add_value(key, each)
        else:
            self._add(pack_option(name, {"ref": value.ref} if hasattr(value, "ref") else value))

    def _add_tensor(self, name: str, array: NDArray[Any]) -> None:
        if array.nbytes > MOST_TENSOR_BYTES:
            detail = f"{name} has {array.nbytes:,} bytes; msgpack carries under 4 GiB a tensor"
            raise TooLargeError(detail, name)
        self._add(_tensor_head(array.dtype, array.shape, self.size % ALIGNMENT))
        self._add(np.ascontiguousarray(array).reshape(-1).view(np.uint8).data)

    def _add(self, data: bytes | memoryview) -> None:
        self.size += len(data)
        if len(data) >= SLICE_BYTES // 8:
            self.parts.append(memoryview(data))
        elif self.parts and isinstance(self.parts[-1], bytearray):
            self.parts[-1] += data
        else:
            self.parts.append(bytearray(data))


@lru_cache(maxsize=1024)
def _tensor_head(dtype: DType, shape: Shape, offset: int) -> bytes:
    """A tensor's map up to its data, padded to align that if the map starts at `offset`."""
    # This is packed by hand, since a packer would copy the data. 0x84 opens a map of four entries,
    # and 0xc6 a bin with a 32-bit length.
    head = b"\x84" + b"".join(map(_pack, ("dtype", NAMES[dtype], "shape", shape, "pad")))
    tail = _pack("data") + b"\xc6" + TensorType(shape, dtype).nbytes.to_bytes(4)
    pad = -(offset + len(head) + len(_pack(b"")) + len(tail)) % ALIGNMENT
    return head + _pack(bytes(pad)) + tail
