"""Pools host memory, since fresh pages cost more than filling them."""

import math
import threading
import weakref
from collections.abc import Callable
from typing import TypeAlias

import numpy as np
from numpy.typing import NDArray

from gradserve_core.dtypes import DType, Shape

Bytes: TypeAlias = NDArray[np.uint8]

# malloc already reuses anything smaller.
SMALLEST_POOLED = 128 * 1024


class BufferPool:
    """Lends buffers from `allocate`, up to `capacity` bytes in all, and plain memory past that.

    A buffer comes back when the last view of it is gone, so none is reused while anything, a socket
    included, can still read it. Buffers are not cleared between uses.
    """

    def __init__(self, allocate: Callable[[int], Bytes], capacity: int) -> None:
        self._allocate, self._capacity, self._room = allocate, capacity, capacity
        # Idle blocks are kept oldest first. No lock guards them, because a buffer may come back on
        # any thread, even one that holds the lock.
        self._idle: dict[int, Bytes] = {}
        self._growing = threading.Lock()

    @property
    def held(self) -> int:
        return self._capacity - self._room

    @property
    def lent(self) -> int:
        return self.held - sum(map(len, self._idle.copy().values()))

    def trim(self) -> None:
        """Frees the idle buffers."""
        with self._growing:
            for key in self._idle.copy():
                self._room += len(self._idle.pop(key, ()))

    def take_if_ready(self, size: int) -> Bytes | None:
        """Returns a buffer, or None if the pool would have to grow. Pinning memory is slow."""
        if size < SMALLEST_POOLED:
            return np.empty(size, np.uint8)
        needed, idle = _size_class(size), self._idle.copy().items()
        # A larger block saves an allocation, so one is used while the waste is small for the pool.
        most = max(needed, min(2 * needed, self._capacity // 8 - self.lent))
        fitting = [(len(block), key) for key, block in idle if needed <= len(block) <= most]
        for _, key in sorted(fitting):
            if (block := self._idle.pop(key, None)) is not None:
                return self._lend(block, size)
        return None

    def take(self, size: int) -> Bytes:
        if (buffer := self.take_if_ready(size)) is not None:
            return buffer
        needed = _size_class(size)
        with self._growing:
            idle = {key: len(block) for key, block in self._idle.copy().items()}
            for key in idle if self._room + sum(idle.values()) >= needed else ():
                if self._room < needed:
                    self._room += len(self._idle.pop(key, ()))
            if self._room < needed:
                return np.empty(size, np.uint8)
            block = self._allocate(needed)
            self._room -= needed
        return self._lend(block, size)

    def array(self, shape: Shape, dtype: DType) -> NDArray[np.generic]:
        if (size := math.prod(shape) * dtype.itemsize) < SMALLEST_POOLED:
            return np.empty(shape, dtype)
        return self.take(size).view(dtype).reshape(shape)

    def _lend(self, block: Bytes, size: int) -> Bytes:
        # The memoryview makes views of the loan keep the loan alive, and not just the block.
        loan = np.frombuffer(block.data, np.uint8, size)
        weakref.finalize(loan, self._idle.__setitem__, id(block), block)
        return loan


def _size_class(size: int) -> int:
    """Rounds a size up by at most a sixteenth, so that requests of similar sizes share buffers."""
    return size + -size % (1 << size.bit_length() - 5)
