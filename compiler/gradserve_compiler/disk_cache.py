"""Keeps compiled programs on disk, so that they outlast the server."""

import os
import tempfile
from contextlib import suppress
from hashlib import sha256
from pathlib import Path

# A file takes a whole number of blocks, so many small ones must count for more than their bytes.
BLOCK_BYTES = 4096
CHECKSUM_BYTES = 32


class DiskCache:
    """Each owner has a folder and a share of the bytes. Threads and servers may share a cache.

    Nothing here raises: a file that cannot be read or written is only a miss.
    """

    def __init__(self, folder: str, most_bytes: int, owners: int) -> None:
        home = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")
        self._folder = Path(folder or Path(home, "gradserve"), "programs")
        self._most, self._share = most_bytes, most_bytes // owners

    def load(self, owner: int, name: str) -> bytes | None:
        path = self._path(owner, name)
        with suppress(OSError), path.open("rb") as file:
            # The contents are run as code, so a file that another user wrote is not trusted.
            if os.fstat(file.fileno()).st_uid != os.geteuid():
                return None
            checksum, data = file.read(CHECKSUM_BYTES), file.read()
            if checksum == _checksum(name, data):
                with suppress(OSError):
                    os.utime(path)
                return data
        return None

    def save(self, owner: int, name: str, data: bytes) -> None:
        path, size = self._path(owner, name), _size_on_disk(CHECKSUM_BYTES + len(data))
        if size > self._share:
            return
        with suppress(OSError):
            path.parent.mkdir(0o700, parents=True, exist_ok=True)
            self._shrink(f"{path.parent.name}/*", self._share - size)
            # A server with other keys may have left folders that no owner here has.
            self._shrink("key-*/*", self._most - size)
            descriptor, unfinished = tempfile.mkstemp(dir=path.parent)
            try:
                with open(descriptor, "wb") as file:
                    file.write(_checksum(name, data) + data)
                os.replace(unfinished, path)
            finally:
                Path(unfinished).unlink(missing_ok=True)

    def _path(self, owner: int, name: str) -> Path:
        return self._folder / f"key-{owner}" / name

    def _shrink(self, pattern: str, most: int) -> None:
        """Deletes the files that were used longest ago, until the rest have `most` bytes."""
        files = []
        for path in self._folder.glob(pattern):
            with suppress(FileNotFoundError):
                found = path.stat()
                files.append((found.st_mtime_ns, _size_on_disk(found.st_size), path))
        for _, size, path in sorted(files, reverse=True):
            if (most := most - size) < 0:
                path.unlink(missing_ok=True)


def _checksum(name: str, data: bytes) -> bytes:
    return sha256(name.encode() + data).digest()


def _size_on_disk(size: int) -> int:
    return size + -size % BLOCK_BYTES
