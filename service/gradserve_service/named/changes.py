"""The data folder's lock, and the list in it of the names that were changed last.

By that list each server keeps count of every owner's tensors, without reading all records again.
"""

import fcntl
import os
import secrets
import time
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from gradserve_core.errors import BusyError
from gradserve_service.named.files import descriptor
from gradserve_service.named.records import ID_LENGTH, Record

# The file always has this many lines, so that writing it needs no space on a full disk.
LINES = 1024
# A line has random digits that tell it from all others, and then a name's id.
LINE_BYTES = 2 * ID_LENGTH + 1
POLL_SECONDS = 0.002


class Changes:
    def __init__(self, path: Path) -> None:
        self._path = path

    @contextmanager
    def locked(self, seconds: float) -> Iterator[None]:
        """Keeps all other threads and servers out, or raises BusyError after `seconds`."""
        deadline = time.monotonic() + seconds
        # Each use opens the file anew, so that the lock holds among threads as among processes.
        with descriptor(self._path, os.O_RDWR | os.O_CREAT) as lock:
            while not _try_to_lock(lock):
                if time.monotonic() >= deadline:
                    raise BusyError("the data folder is locked, as it is during a backup")
                time.sleep(POLL_SECONDS)
            yield

    def newest_first(self, count: int = LINES) -> list[bytes]:
        with suppress(FileNotFoundError), self._path.open("rb") as file:
            return file.read(count * LINE_BYTES).split()
        return []

    @contextmanager
    def noting(self, id: str) -> Iterator[None]:
        """Notes a change under the lock: first in case of a crash, and again once it is made."""
        self._note(id)
        try:
            yield
        finally:
            self._note(id)

    def _note(self, id: str) -> None:
        lines = [f"{secrets.token_hex(ID_LENGTH // 2)}{id}".encode(), *self.newest_first(LINES - 1)]
        with descriptor(self._path, os.O_WRONLY) as file:
            os.pwrite(file, b"\n".join(lines).ljust(LINES * LINE_BYTES), 0)


class Usage:
    """Counts each owner's names and bytes. Use it only under the lock."""

    def __init__(self, changes: Changes) -> None:
        self._changes = changes
        self._by_id: dict[str, tuple[str, int]] = {}
        self.names, self.bytes = Counter[str](), Counter[str]()
        # The counts include every change up to this line.
        self._seen: bytes | None = None

    def update(
        self, all_ids: Callable[[], list[str]], read: Callable[[str], Record | None]
    ) -> None:
        lines, seen, self._seen = self._changes.newest_first(), self._seen, None
        if seen is not None and seen in lines:
            ids = {line[ID_LENGTH:].decode() for line in lines[: lines.index(seen)]}
        else:
            ids = {*self._by_id, *all_ids()}
        for id in ids:
            record = read(id)
            if old := self._by_id.pop(id, None):
                self._count(*old, -1)
            if record:
                self._by_id[id] = new = record.owner, record.type.nbytes
                self._count(*new, 1)
        self._seen = lines[0] if lines else None

    def _count(self, owner: str, nbytes: int, sign: int) -> None:
        self.names[owner] += sign
        self.bytes[owner] += sign * nbytes


def _try_to_lock(file: int) -> bool:
    with suppress(BlockingIOError):
        fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        return True
    return False
