"""Writes files so that they outlast a crash, and turns a disk's faults into our errors."""

import errno
import os
import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from gradserve_core.errors import GradserveError, StoreFullError
from gradserve_service.logs import log

DISK_ADVICE = "client.tensors() lists named tensors, and client.delete(name) deletes one"


def write_synced(path: Path, data: bytes, size: int = 0) -> None:
    """If `size` is larger, the rest of the file is a hole, which takes no space yet."""
    with path.open("wb") as file:
        file.write(data)
        file.truncate(max(size, len(data)))
        os.fsync(file.fileno())


def sync_folder(path: Path) -> None:
    """Makes the files that were created or renamed in the folder outlast a loss of power."""
    with descriptor(path, os.O_RDONLY) as folder:
        os.fsync(folder)


@contextmanager
def descriptor(path: Path | str, flags: int, folder: int | None = None) -> Iterator[int]:
    opened = os.open(path, flags, 0o666, dir_fd=folder)
    try:
        yield opened
    finally:
        os.close(opened)


def entries_of(folder: Path, pattern: str) -> list[Path]:
    """Returns those whose names match. The folder may hold others' files, which must stay."""
    try:
        return [folder / name for name in os.listdir(folder) if re.fullmatch(pattern, name)]
    except (FileNotFoundError, NotADirectoryError):
        return []


@contextmanager
def disk_errors() -> Iterator[None]:
    try:
        yield
    except OSError as error:
        if error.errno in (errno.EMFILE, errno.ENFILE):
            # The gate answers these with `busy`.
            raise
        log.error("the data folder failed", extra={"cause": str(error)})
        if error.errno in (errno.ENOSPC, errno.EDQUOT):
            raise StoreFullError(f"the server's disk is full; {DISK_ADVICE}") from error
        raise GradserveError(f"the server cannot use its --data-dir: {error.strerror}") from error
