"""Resident tensors stay on the device, never change, and are private to the key that made them."""

import asyncio
import secrets
import threading
import weakref
from collections import Counter, OrderedDict
from collections.abc import Collection, Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass
from itertools import takewhile
from time import monotonic
from typing import Any, Self

from gradserve_core.dtypes import NAMES
from gradserve_core.errors import StoreFullError, UnknownRefError, quote
from gradserve_kernels.runtime.job import Array, total_bytes
from gradserve_service.config.settings import Settings
from gradserve_service.execution.admission import Admission

REF_BYTES = 16


@dataclass(slots=True)
class _Entry:
    array: Array
    key: int
    last_used: float
    # This many requests are using the tensor. It does not expire while any is.
    users: int = 0


class Store:
    """Holds resident tensors by their refs.

    A tensor's memory is freed, and counted as free, once no ref and no request has it. Call
    `check_room`, `charge` and `add` only on the event loop. Any thread may call the other methods.
    """

    def __init__(self, settings: Settings, admission: Admission) -> None:
        self._settings, self._admission = settings, admission
        # The least recently used entry comes first.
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

    def charge(self, key: int, arrays: Collection[Array]) -> None:
        """Counts all of the arrays or none against the limits, each until its memory is freed."""
        self.check_room(key, arrays)
        later = asyncio.get_running_loop().call_soon_threadsafe
        for array in arrays:
            weakref.finalize(array, later, self._count, key, -array.nbytes, -1).atexit = False
        self._count(key, total_bytes(arrays), len(arrays))

    def add(self, key: int, arrays: Mapping[str, Array]) -> dict[str, Any]:
        """Stores all of the arrays or none. Returns each one's description for the reply."""
        self.charge(key, arrays.values())
        described, now, seconds = {}, monotonic(), self._settings.ttl_seconds
        refs = secrets.token_bytes(REF_BYTES * len(arrays)).hex(" ", REF_BYTES).split()
        with self._lock:
            for ref, (name, array) in zip(refs, arrays.items(), strict=True):
                self._entries[ref] = _Entry(array, key, now)
                dtype, shape = NAMES[array.dtype], array.shape
                described[name] = {
                    "ref": ref,
                    "dtype": dtype,
                    "shape": shape,
                    "expires_in": seconds,
                }
        return described

    def begin_use(self, key: int, ref: str, field: str | None) -> Array:
        with self._lock:
            entry = self._find(key, ref, field)
            entry.users += 1
            return entry.array

    def end_uses(self, refs: list[str]) -> None:
        """Empties the list. Another thread may be adding to it, or ending its uses too."""
        now = monotonic()
        with self._lock:
            while refs:
                if entry := self._entries.get(ref := refs.pop()):
                    entry.users, entry.last_used = entry.users - 1, now
                    self._entries.move_to_end(ref)

    def remove(self, key: int, ref: str) -> None:
        """Drops a ref. Freeing may wait for the GPU, so this and `expire` free outside the lock."""
        with self._lock:
            entry = self._find(key, ref, None)
            del self._entries[ref]
        del entry

    def take(self, refs: Iterable[str]) -> list[Array]:
        """Drops refs that a request is using, and gives their arrays, for the caller to let go."""
        with self._lock:
            return [entry.array for ref in refs if (entry := self._entries.pop(ref, None))]

    def expire(self) -> None:
        with self._lock:
            old = takewhile(lambda item: self._is_past_ttl(item[1]), self._entries.items())
            expired = [self._entries.pop(ref) for ref, entry in list(old) if not entry.users]
        del expired

    def _find(self, key: int, ref: str, field: str | None) -> _Entry:
        entry = self._entries.get(ref)
        if entry is None or entry.key != key or (not entry.users and self._is_past_ttl(entry)):
            raise UnknownRefError(
                f"the server does not hold {field or 'the tensor'}, ref {quote(ref)}: it was "
                f"freed, went unused for {self._settings.ttl_seconds:g} seconds, was made with "
                "another key, or was lost when a server ended; put it again. In a cluster, a "
                "request's refs must also all come from its own X-Session-ID, or one client",
                field,
            )
        return entry

    def _is_past_ttl(self, entry: _Entry) -> bool:
        return monotonic() - entry.last_used > self._settings.ttl_seconds

    def _count(self, key: int, size: int, count: int) -> None:
        self._bytes[key] += size
        self._counts[key] += count
        self._admission.stored += size
        if size < 0:
            self._admission.serve_queue()


class Lease:
    """Keeps the resident tensors that a request uses from expiring.

    Their time to live starts anew when the `with` block ends.
    """

    def __init__(self, store: Store, key: int) -> None:
        self._store, self.key = store, key
        self._refs: list[str] = []
        self._has_ended = False
        # These arrays have lost their refs, and are freed once the job has let go of them too.
        self.donated: list[Array] = []

    def use(self, ref: str, field: str | None = None) -> Array:
        array = self._store.begin_use(self.key, ref, field)
        self._refs.append(ref)
        if self._has_ended:
            # The request was cancelled while another thread was still checking it.
            self.__exit__()
        return array

    def use_all(self, refs: Collection[str], field: str) -> None:
        """Skips those that are in use already, as a call's donated inputs are."""
        used = set(self._refs)
        for ref in refs:
            if ref not in used:
                self.use(ref, field)

    def renew(self, refs: Iterable[str]) -> None:
        for ref in refs:
            with suppress(UnknownRefError):
                self.use(ref)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self._has_ended = True
        if self._refs:
            self._store.end_uses(self._refs)
