"""Reads a long list of numbers into an array, a piece at a time.

Decoded at once, a list takes up to a hundred times its bytes as Python objects, and holds the GIL
for seconds. Here its shape is found first, so that its array can be claimed before it is read.
"""

import math
import re
import time
from abc import ABC, abstractmethod
from collections.abc import Generator, Iterator
from contextlib import suppress
from itertools import islice
from typing import Any

import msgpack
import msgspec
import numpy as np
from numpy.typing import NDArray

from gradserve_core.dtypes import MAX_RANK, DType, Shape, check_shape
from gradserve_core.errors import InvalidArgumentError
from gradserve_core.operands import from_numbers, ragged
from gradserve_kernels.runtime.supervision import checkpoint

# Reading a piece holds the GIL for a fraction of a millisecond.
PIECE_NUMBERS, PIECE_BYTES = 1024, 8192
# A msgpack piece has at most this many bytes: 9 for each number, and 5 for each list around it.
WINDOW_BYTES = PIECE_NUMBERS * (9 + 5 * MAX_RANK)
# Each byte of a piece takes at most this many bytes once it is decoded to Python objects.
OBJECT_BYTES = 100
_COMMA, _OPENING, _CLOSING = b",[]"
_NOT_PUNCTUATION = bytes(set(range(256)) - set(b",[]"))


class NumberList(ABC):
    """A list that is well-formed, though it may be ragged or hold things other than numbers."""

    def __init__(self, field: str, raw: msgspec.Raw, dtype: DType) -> None:
        self._field, self._raw, self._dtype = field, memoryview(raw), dtype
        self.shape = check_shape(field, self._find_shape())
        if math.prod(self.shape) > len(raw):
            raise ragged(field)

    @property
    def workspace(self) -> int:
        """Reading takes this many bytes in addition to the array."""
        return min(len(self._raw), WINDOW_BYTES) * OBJECT_BYTES

    def read(self) -> NDArray[Any]:
        flat, filled = np.empty(math.prod(self.shape), self._dtype), 0
        for piece in self._pieces():
            flat[filled : filled + piece.size] = piece.reshape(-1)
            filled += piece.size
            checkpoint()
            # This hands the GIL to any thread that is waiting for it.
            time.sleep(0)
        return flat.reshape(self.shape)

    def _array(self, numbers: object, shape: Shape) -> NDArray[Any]:
        if (array := from_numbers(self._field, numbers, self._dtype)).shape != shape:
            raise ragged(self._field)
        return array

    @abstractmethod
    def _find_shape(self) -> list[int]: ...

    @abstractmethod
    def _pieces(self) -> Iterator[NDArray[Any]]: ...


class MsgpackList(NumberList):
    def _find_shape(self) -> list[int]:
        """Follows the first element of each list. The other rows are checked as they are read."""
        unpacker, shape = self._unpacker(0), list[int]()
        with suppress(ValueError):
            while len(shape) <= MAX_RANK and 0 not in shape:
                shape.append(unpacker.read_array_header())
        return shape

    def _pieces(self) -> Iterator[NDArray[Any]]:
        try:
            yield from self._rows(0, self.shape)
        except InvalidArgumentError:
            raise
        except (ValueError, TypeError, OverflowError) as error:
            raise ragged(self._field) from error

    def _rows(self, start: int, shape: Shape) -> Generator[NDArray[Any], None, int]:
        """Yields the list that begins at `start`, and returns where it ends."""
        head, row = self._unpacker(start, 5), shape[1:]
        if head.read_array_header() != shape[0]:
            raise ragged(self._field)
        start, at_once = start + head.tell(), PIECE_NUMBERS // math.prod(filter(None, row))
        for first in range(0, shape[0], max(1, at_once)):
            if not at_once:
                start = yield from self._rows(start, row)
                continue
            unpacker, count = self._unpacker(start), min(at_once, shape[0] - first)
            yield self._array(list(islice(unpacker, count)), (count, *row))
            start += unpacker.tell()
        return start

    def _unpacker(self, start: int, size: int = WINDOW_BYTES) -> Any:
        unpacker = msgpack.Unpacker(max_buffer_size=size, max_array_len=PIECE_NUMBERS)
        unpacker.feed(self._raw[start : start + size])
        return unpacker


class JsonList(NumberList):
    """A JSON list. Its brackets and commas give the shape, and without brackets it is flat."""

    def _find_shape(self) -> list[int]:
        # These count, for each depth, the lists that open there and the commas that stand there.
        lists, commas = np.zeros((2, MAX_RANK + 2), np.int64)
        for _, opening_depths, comma_depths in self._parts(8 * PIECE_BYTES):
            lists += np.bincount(opening_depths, minlength=len(lists))
            commas += np.bincount(comma_depths, minlength=len(commas))
        shape: list[int] = []
        for count, between in zip(lists[1:].tolist(), commas[1:].tolist(), strict=True):
            if count:
                if count != math.prod(shape) or between % count:
                    raise ragged(self._field)
                shape.append(between // count + 1)
        return shape if re.search(rb"[^][,\s]", self._raw) else [*shape[:-1], 0]

    def _pieces(self) -> Iterator[NDArray[Any]]:
        rank, seen = len(self.shape), 0
        rows = [math.prod(filter(None, self.shape[axis:])) for axis in range(1, rank)]
        for text, _, comma_depths in self._parts(PIECE_BYTES):
            # A comma stands one list further out for each row that ends before it.
            numbers = np.arange(seen + 1, seen + 1 + len(comma_depths))
            if (comma_depths != rank - sum(numbers % size == 0 for size in rows)).any():
                raise ragged(self._field)
            seen += len(comma_depths)
            if 0 not in self.shape:
                flat = text.removesuffix(b",").translate(None, b"[]")
                yield self._array(self._decoded(b"[%b]" % flat), (flat.count(b",") + 1,))

    def _decoded(self, text: bytes) -> Any:
        try:
            return msgspec.json.decode(text)
        except (msgspec.ValidationError, UnicodeError) as error:
            detail = f"{self._field} cannot be read: {str(error)[:120]}"
            raise InvalidArgumentError(detail, self._field) from error
        except msgspec.DecodeError as error:
            raise ragged(self._field) from error

    def _parts(self, size: int) -> Iterator[tuple[bytes, NDArray[Any], NDArray[Any]]]:
        """Yields text that ends after a comma, with the depths of its openings and its commas."""
        start = depth = 0
        while start < len(self._raw):
            comma = re.compile(b",").search(self._raw, start + size)
            end = comma.end() if comma else len(self._raw)
            text, start = bytes(self._raw[start:end]), end
            marks = np.frombuffer(text.translate(None, _NOT_PUNCTUATION), np.uint8)
            if len(marks) > 2 * size:
                raise ragged(self._field)
            depths = depth + np.cumsum((marks == _OPENING).astype("i1") - (marks == _CLOSING))
            depth, depths = depths[-1], depths.clip(0, MAX_RANK + 1)
            yield text, depths[marks == _OPENING], depths[marks == _COMMA]
