"""Keeps the memory of a few freed resident tensors for the next ones of the same size.

A training step frees its parameters and makes new ones. Asking the driver each time would wait for
the whole GPU, and new addresses would need new recordings.
"""

import threading
from typing import Any

MOST_SPARES, MOST_BYTES = 256, 32 * 2**20


class Spares:
    def __init__(self) -> None:
        # The oldest comes first. The lock is reentrant, since a finalizer may call `add` anywhere.
        self._kept: dict[int, Any] = {}
        self._addresses_by_size: dict[int, set[int]] = {}
        self._bytes, self._lock = 0, threading.RLock()

    def add(self, memory: Any) -> None:
        if not 0 < memory.size <= MOST_BYTES // 2:
            return
        with self._lock:
            self._kept[memory.ptr] = memory
            self._addresses_by_size.setdefault(memory.size, set()).add(memory.ptr)
            self._bytes += memory.size
            while len(self._kept) > MOST_SPARES or self._bytes > MOST_BYTES:
                self._remove(next(iter(self._kept)))

    def take(self, size: int) -> Any:
        """Returns the one at the lowest address, so that a loop's addresses repeat, or None."""
        with self._lock:
            fitting = self._addresses_by_size.get(size)
            return self._remove(min(fitting)) if fitting else None

    def clear(self) -> None:
        with self._lock:
            for address in list(self._kept):
                self._remove(address)

    def _remove(self, address: int) -> Any:
        if (memory := self._kept.pop(address, None)) is not None:
            self._bytes -= memory.size
            (fitting := self._addresses_by_size[memory.size]).remove(address)
            if not fitting:
                del self._addresses_by_size[memory.size]
        return memory
