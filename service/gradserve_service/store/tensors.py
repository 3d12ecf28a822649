"""Unnamed tensors stay on the device, never change, and are private to the key that made them."""

import asyncio
import secrets
import threading
import weakref
from collections import Counter, OrderedDict
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass
from itertools import takewhile
from time import monotonic
from typing import Any

from gradserve_core.dtypes import NAMES
from gradserve_core.errors import InvalidArgumentError, StoreFullError, UnknownRefError, quote
from gradserve_core.parts import part_count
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
    # These parts have yet to arrive. Until they have, the tensor's memory must not be read.
    missing: set[int] | None = None


class Store:
    """Holds unnamed tensors by their refs.

    A tensor's memory is freed, and counted as free, once no ref and no request has it. Call
    `check_room`, `charge` and `add` only on the event loop. Any thread may call the other methods.
    """

    def __init__(self, settings: Settings, admission: Admission) -> None:
        self._settings, self._admission = settings, admission
        # The least recently used entry comes first.
        self._entries: OrderedDict[str, _Entry] = OrderedDict()
        self._lock = threading.Lock()
        self._bytes, self._counts = Counter[int](), Counter[int]()
        # This counts all keys' unnamed tensors, and their programs' constants.
        self.nbytes = 0

    def __len__(self) -> int:
        return len(self._entries)

    def check_room(self, key: int, tensors: Collection[Array]) -> None:
        size, settings = total_bytes(tensors), self._settings
        for name, unit, held, more, most in [
            ("max_store_bytes", "bytes", self.nbytes, size, settings.max_store_bytes),
            ("max_key_bytes", "bytes", self._bytes[key], size, settings.max_key_bytes),
            ("max_key_refs", "refs", self._counts[key], len(tensors), settings.max_key_refs),
        ]:
            if held + more > most:
                detail = f"{held:,} {unit} are kept, and {more:,} more would pass {name}, {most:,}"
                raise StoreFullError(f"{detail}. {self.what_fills(key)}")

    def what_fills(self, key: int) -> str:
        """Says whose tensors are in the store, and how to free the key's own."""
        own = self._bytes[key]
        others = f"Other keys have {self.nbytes - own:,} bytes" if self.nbytes > own else ""
        if not self._counts[key]:
            return others or "A tensor that is put with a name does not count against a key's share"
        return (
            f"This key has {own:,} bytes in {self._counts[key]:,} unnamed tensors, which "
            "client.tensors() lists. client.free(handles) frees some, and client.clear() all"
            f"{others and '. '}{others}"
        )

    def charge(self, key: int, arrays: Collection[Array]) -> None:
        """Counts all of the arrays or none against the limits, each until its memory is freed."""
        self.check_room(key, arrays)
        later = asyncio.get_running_loop().call_soon_threadsafe
        for array in arrays:
            weakref.finalize(array, later, self._count, key, -array.nbytes, -1).atexit = False
        self._count(key, total_bytes(arrays), len(arrays))

    def add(self, key: int, arrays: Mapping[str, Array], is_blank: bool) -> dict[str, Any]:
        """Stores all of the arrays or none. Returns each one's description for the reply.

        If they are blank, their elements will come in parts.
        """
        self.charge(key, arrays.values())
        described, now, seconds = {}, monotonic(), self._settings.ttl_seconds
        refs = secrets.token_bytes(REF_BYTES * len(arrays)).hex(" ", REF_BYTES).split()
        with self._lock:
            for ref, (name, array) in zip(refs, arrays.items(), strict=True):
                missing = set(range(part_count(array.nbytes))) if is_blank else None
                self._entries[ref] = _Entry(array, key, now, 0, missing)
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
            if entry.missing:
                detail = f"{field or 'the tensor'} still lacks part {min(entry.missing)}"
                raise InvalidArgumentError(detail, field)
            entry.users += 1
            return entry.array

    def unfinished(self, key: int, ref: str) -> Array:
        """Returns the array for a part to be written to, or None if it has all of them."""
        with self._lock:
            entry = self._find(key, ref, None)
            entry.last_used = monotonic()
            self._entries.move_to_end(ref)
            return entry.array if entry.missing else None

    def mark_arrived(self, ref: str, part: int) -> None:
        with self._lock:
            if (entry := self._entries.get(ref)) and entry.missing:
                entry.missing.discard(part)

    def listed(self, key: int) -> list[dict[str, Any]]:
        """Describes the key's tensors, from the least recently used."""
        with self._lock:
            found = [(ref, entry.array) for ref, entry in self._entries.items() if entry.key == key]
        return [
            {"ref": ref, "name": None, "dtype": NAMES[x.dtype], "shape": x.shape, "bytes": x.nbytes}
            for ref, x in found
        ]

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

    def free(self, key: int, refs: Iterable[str] | None) -> int:
        """Drops those of the refs that are the key's, or all that it has. Returns their number."""
        with self._lock:
            entries = self._entries
            chosen = entries.keys() if refs is None else entries.keys() & refs
            freed = [entries.pop(ref) for ref in list(chosen) if entries[ref].key == key]
        return len(freed)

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
        self.nbytes += size
        self._admission.stored += size
        if size < 0:
            self._admission.serve_queue()
