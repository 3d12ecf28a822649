"""Resident tensors: on the device, immutable, and private to the key that made them."""

import asyncio
import secrets
import threading
import weakref
from collections import Counter, OrderedDict
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from functools import partial
from time import monotonic
from typing import Any

from gradserve_core.dtypes import NAMES
from gradserve_core.errors import StoreFullError, UnknownRefError, quote
from gradserve_kernels.job import Array, total_bytes
from gradserve_service.admission import Admission
from gradserve_service.settings import Settings


@dataclass
class _Entry:
    array: Array
    key: int
    last_used: float


class Store:
    """A tensor's memory is freed, and counted as free, once no ref and no request has it.

    `check_room` and `add` are for the event loop's thread. The rest is for any.
    """

    def __init__(self, settings: Settings, admission: Admission) -> None:
        self._settings, self._admission = settings, admission
        # The least recently used first.
        self._entries: OrderedDict[str, _Entry] = OrderedDict()
        self._lock = threading.Lock()
        self._bytes, self._counts = Counter[int](), Counter[int]()

    def __len__(self) -> int:
        return len(self._entries)

    def check_room(self, key: int, tensors: Collection[Array]) -> None:
        size, settings = total_bytes(tensors), self._settings
        for name, unit, held, more, most in [
            ("max_store_bytes", "bytes", self._admission.stored, size, settings.max_store_bytes),
            ("max_key_bytes", "bytes", self._bytes[key], size, settings.max_key_bytes),
            ("max_key_refs", "refs", self._counts[key], len(tensors), settings.max_key_refs),
        ]:
            if held + more > most:
                detail = f"{held:,} {unit} are kept, and {more:,} more would pass {name}, {most:,}"
                raise StoreFullError(f"{detail}; free what you no longer need")

    def add(self, key: int, arrays: Mapping[str, Array]) -> dict[str, Any]:
        """Keeps all or none. Returns what the caller is told of each."""
        self.check_room(key, arrays.values())
        loop, described = asyncio.get_running_loop(), {}
        for name, array in arrays.items():
            ref = secrets.token_hex(16)
            self._count(key, array.nbytes, 1)
            uncount = partial(self._count, key, -array.nbytes, -1)
            weakref.finalize(array, partial(loop.call_soon_threadsafe, uncount)).atexit = False
            with self._lock:
                self._entries[ref] = _Entry(array, key, monotonic())
            outline = {"dtype": NAMES[array.dtype], "shape": array.shape}
            described[name] = {"ref": ref, **outline, "expires_in": self._settings.ttl_seconds}
        return described

    def use(self, key: int, ref: str, field: str | None = None) -> Array:
        with self._lock:
            entry = self._find(key, ref, field)
            entry.last_used = monotonic()
            self._entries.move_to_end(ref)
            return entry.array

    def remove(self, key: int, ref: str) -> None:
        """Freeing may wait for the GPU, so this and `expire` do it outside the lock."""
        with self._lock:
            entry = self._find(key, ref, None)
            del self._entries[ref]
        del entry

    def expire(self) -> None:
        expired = []
        with self._lock:
            while self._entries and self._has_expired(next(iter(self._entries.values()))):
                expired.append(self._entries.popitem(last=False))

    def _find(self, key: int, ref: str, field: str | None) -> _Entry:
        entry = self._entries.get(ref)
        if entry is None or entry.key != key or self._has_expired(entry):
            raise UnknownRefError(
                f"the server does not hold {field or 'the tensor'}, ref {quote(ref)}: it was "
                f"freed, went unused for {self._settings.ttl_seconds:g} seconds, was made with "
                "another key, or was lost when a server ended; put it again. In a cluster, a "
                "request's refs must also all come from its own X-Session-ID, or one client",
                field,
            )
        return entry

    def _has_expired(self, entry: _Entry) -> bool:
        return monotonic() - entry.last_used > self._settings.ttl_seconds

    def _count(self, key: int, size: int, count: int) -> None:
        self._bytes[key] += size
        self._counts[key] += count
        self._admission.stored += size
        if size < 0:
            self._admission.serve_queue()
