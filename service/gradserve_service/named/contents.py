"""Reads a named tensor's two files: its .npy, and the list of its parts' checksums."""

import os
from collections import deque
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from hashlib import sha256
from pathlib import Path
from typing import Self

from gradserve_core.dtypes import TensorType
from gradserve_core.parts import PART_BYTES, part_count, part_size
from gradserve_kernels.runtime.buffers import Bytes
from gradserve_service.named.records import Record, damaged, title_of

DATA, CHECKSUMS = ".npy", ".sha256"
# The header fills a page, so two machines that write different parts never write to one page.
HEADER_BYTES = 4096
# Each part has a line with its SHA-256 in hexadecimal.
LINE_BYTES = 65

# A download opens the files anew for each part. These lists were right, and are not read again.
_checked_lists = deque[tuple[str, int, int, int]](maxlen=64)


def header_of(type: TensorType) -> bytes:
    """Returns the start of a .npy file. NumPy's own writer cannot pad it to a page."""
    fields = {"descr": type.dtype.str, "fortran_order": False, "shape": type.shape}
    text = repr(fields).encode().ljust(HEADER_BYTES - 11) + b"\n"
    return b"\x93NUMPY\x01\x00" + len(text).to_bytes(2, "little") + text


def has_checksum(part: memoryview, number: int, checksums: int) -> bool:
    """Says whether a part matches its line in the file whose descriptor is `checksums`."""
    line = os.pread(checksums, LINE_BYTES, number * LINE_BYTES)
    return line == b"%b\n" % sha256(part).hexdigest().encode()


class Contents:
    """The open files of one version. They stay readable if the name is replaced meanwhile.

    Every byte is checked before it is given out, and a fault raises DamagedTensorError.
    """

    def __init__(self, folder: Path, record: Record) -> None:
        self.record, self._nbytes = record, record.type.nbytes
        with ExitStack() as files:
            self._data, self._checksums = (
                files.enter_context(open(folder / f"{record.version}{suffix}", "rb", 0))
                for suffix in (DATA, CHECKSUMS)
            )
            size, wanted = os.fstat(self._data.fileno()).st_size, HEADER_BYTES + self._nbytes
            self._check(size == wanted, f"its file has {size:,} bytes, not {wanted:,}")
            is_right = self._data.read(HEADER_BYTES) == header_of(record.type)
            self._check(is_right, "its file's header has changed")
            self._check_list()
            self._files = files.pop_all()

    def read_part(self, number: int, into: memoryview) -> None:
        count = os.preadv(self._data.fileno(), [into], HEADER_BYTES + number * PART_BYTES)
        is_right = count == len(into) and has_checksum(into, number, self._checksums.fileno())
        self._check(is_right, f"part {number} does not have its checksum")

    def read_all(
        self, threads: int, take: Callable[[int], Bytes], use: Callable[[int, Bytes], object]
    ) -> None:
        """Reads each part into a buffer from `take`, and gives its number and it to `use`."""

        def read(number: int) -> None:
            self.read_part(number, (buffer := take(part_size(self._nbytes, number))).data)
            use(number, buffer)

        with ThreadPoolExecutor(threads, "gradserve-read") as readers:
            for _ in readers.map(read, range(part_count(self._nbytes))):
                pass

    def _check_list(self) -> None:
        about = os.fstat(self._checksums.fileno())
        state = self.record.checksum, about.st_ino, about.st_size, about.st_ctime_ns
        if state not in _checked_lists.copy():
            found = sha256(self._checksums.readall()).hexdigest()
            self._check(found == self.record.checksum, "its list of checksums has changed")
            _checked_lists.append(state)

    def _check(self, holds: bool, otherwise: str) -> None:
        if not holds:
            raise damaged(title_of(self.record.name), self.record.id, otherwise)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self._files.close()
