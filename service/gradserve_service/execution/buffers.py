"""Host memory for requests and replies, reused because fresh pages cost more than filling them."""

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
SMALLEST_POOLED = 64 * 1024


class BufferPool:
    """Holds at most `capacity` bytes from `allocate`, lent or idle; past that, plain memory.

    A buffer comes back when the last view of it is gone, so none is reused while anything, a socket
    included, can still read it. What it held before is still in it.
    """

    def __init__(self, allocate: Callable[[int], Bytes], capacity: int) -> None:
        self._allocate, self._capacity, self._room = allocate, capacity, capacity
        # Oldest first. Buffers come back from any thread, even inside the lock, so this takes none.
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

    def take_at_once(self, size: int) -> Bytes | None:
        """None if that would mean allocating, which for pinned memory is slow."""
        if size < SMALLEST_POOLED:
            return np.empty(size, np.uint8)
        needed, idle = _rounded(size), self._idle.copy().items()
        # While the waste cannot matter to the budget, a larger one spares allocating another size.
        most = max(needed, min(2 * needed, self._capacity // 8 - self.lent))
        fitting = [(len(block), key) for key, block in idle if needed <= len(block) <= most]
        for _, key in sorted(fitting):
            if (block := self._idle.pop(key, None)) is not None:
                return self._lend(block, size)
        return None

    def take(self, size: int) -> Bytes:
        if (buffer := self.take_at_once(size)) is not None:
            return buffer
        needed = _rounded(size)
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
        return self.take(math.prod(shape) * dtype.itemsize).view(dtype).reshape(shape)

    def _lend(self, block: Bytes, size: int) -> Bytes:
        # Through a memoryview, so that views of the loan keep the loan alive, not just the block.
        loan = np.frombuffer(block.data, np.uint8, size)
        weakref.finalize(loan, self._idle.__setitem__, id(block), block)
        return loan


def drop_tracebacks(error: BaseException | None) -> None:
    """Their frames are often in cycles, and would keep buffers until the garbage collector ran."""
    while error is not None:
        error.__traceback__, error = None, error.__context__


def _rounded(size: int) -> int:
    """Up by a sixteenth at most, so that requests of nearly one size share buffers."""
    return size + -size % (1 << size.bit_length() - 5)
