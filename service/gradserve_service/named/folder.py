"""The data folder, in which each name has a folder with its record and its contents.

A name changes only when its record is renamed into place, or its folder is renamed away. So a
reader needs no lock, and a crash leaves the old contents or the new ones. Several servers may share
the folder. Everything here blocks, so none of it may run on the event loop.
"""

import errno
import fcntl
import os
import secrets
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from gradserve_core.errors import (
    DamagedTensorError,
    GradserveError,
    NotOwnerError,
    UnknownRefError,
    quote,
)
from gradserve_service.logs import log
from gradserve_service.named.contents import Contents
from gradserve_service.named.files import descriptor, entries_of, sync_folder, write_synced
from gradserve_service.named.records import Record, damaged, decode_record, id_of, title_of

RECORD = "record.json"


class DataFolder:
    def __init__(self, path: Path, has_one_owner: bool) -> None:
        self.path, self._has_one_owner = path, has_one_owner
        self.uploads, self._tensors, self._trash = (
            path / name for name in ("uploads", "tensors", "trash")
        )
        # These are all the records as they were at a stamp, by their ids. See `stamp`.
        self._index: dict[str, Record] = {}
        self._indexed_at: bytes | None = None

    def get(self, owner: str, name: str) -> Record:
        record = self._record(id_of(name), title_of(name))
        if record is None or not record.is_readable_by(owner):
            raise _unknown_name(name)
        return record

    def find(self, owner: str, ref: str, field: str | None) -> Record:
        """Returns the record that has this ref, if the name still has those contents."""
        title = f"{field or 'the tensor'}, ref {quote(ref)}"
        record = self._record(ref.partition("-")[0], f"{title},")
        if record is None or not record.is_readable_by(owner):
            why = "its name was deleted, or is private to another owner"
        elif record.ref != ref:
            why = "its name has other contents now, which client.get(name) gives"
        else:
            return record
        raise UnknownRefError(f"the server does not hold {title}: {why}", field)

    def current(self, record: Record) -> Record | None:
        """Returns the name's record as it is now, or None if its contents have changed."""
        with suppress(GradserveError):
            found = self._record(record.id, "")
            return found if found and found.version == record.version else None
        return None

    def records(self) -> list[Record]:
        """Leaves out those that cannot be read, and logs them."""
        found = []
        for folder in entries_of(self._tensors):
            try:
                found.append(self._record(folder.name, "a tensor"))
            except GradserveError as error:
                log.error("unreadable record", extra={"cause": error.detail})
        return [record for record in found if record]

    @contextmanager
    def contents(self, record: Record) -> Iterator[Contents]:
        try:
            with self._opened(record) as contents:
                yield contents
        except OSError as error:
            # NFS says ESTALE if another machine has deleted a file that is open here.
            if error.errno not in (errno.ENOENT, errno.ESTALE, errno.EIO):
                raise
            if not self.current(record):
                detail = f"{title_of(record.name)} was replaced or deleted just now"
                raise UnknownRefError(f"{detail}; get it again") from error
            why = f"its files cannot be read ({error.strerror})"
            raise damaged(title_of(record.name), record.id, why) from error

    def _opened(self, record: Record) -> Contents:
        with suppress(FileNotFoundError):
            return Contents(self._tensors / record.id, record)
        # The name may have changed and changed back. Under the lock its files stand still.
        with self._locked():
            if self.current(record):
                return Contents(self._tensors / record.id, record)
        raise UnknownRefError(f"{title_of(record.name)} was replaced or deleted; get it again")

    def owned(self, owner: str, name: str) -> Record | None:
        """Returns the name's record, if it has one. Raises unless the owner may change it."""
        try:
            record = self._record(id_of(name), title_of(name))
        except DamagedTensorError as error:
            if self._has_one_owner:
                return None
            detail = f"{title_of(name)} has a damaged record, so its owner is not known"
            advice = f"The server's operator can restore or remove tensors/{id_of(name)}"
            raise DamagedTensorError(f"{detail}. {advice}") from error
        if record and record.owner != owner:
            whose = record.owner if record.shared else "another owner"
            detail = f"the name {quote(name)} belongs to {whose}, who alone may change it"
            raise NotOwnerError(detail, "name")
        return record

    def delete(self, owner: str, name: str) -> None:
        with self.changing():
            with suppress(DamagedTensorError):
                self.get(owner, name)
            self.owned(owner, name)
            self.discard(self._tensors / (id := id_of(name)))
            self._index.pop(id, None)
            sync_folder(self._tensors)

    def stamp(self) -> bytes:
        """Returns bytes that change whenever any server changes the folder."""
        with suppress(FileNotFoundError):
            return (self.path / "lock").read_bytes()
        return b""

    @contextmanager
    def changing(self) -> Iterator[None]:
        """Keeps all other threads and servers from changing the folder during the block."""
        for folder in (self.path, self.uploads, self._tensors, self._trash):
            folder.mkdir(0o700, parents=True, exist_ok=True)
        try:
            with self._locked() as lock:
                if self.stamp() != self._indexed_at:
                    self._indexed_at = None
                # The stamp changes first too, in case this process is killed halfway.
                _restamp(lock)
                try:
                    yield
                except OSError:
                    self._indexed_at = None
                    raise
                finally:
                    stamp = _restamp(lock)
                    self._indexed_at = self._indexed_at and stamp
        finally:
            # Deleting a large file takes seconds, so it is done without the lock.
            for path in entries_of(self._trash):
                # Another thread or server may be deleting it too.
                with suppress(OSError):
                    shutil.rmtree(path) if path.is_dir() else path.unlink()

    # The following methods must be called in a `changing` block.

    def records_of(self, owner: str) -> list[Record]:
        if self._indexed_at is None:
            self._index = {record.id: record for record in self.records()}
            self._indexed_at = self.stamp()
        return [record for record in self._index.values() if record.owner == owner]

    def install(self, record: Record, upload: Path) -> None:
        """Gives the name this record, and any contents that are in the upload's folder."""
        write_synced(draft := upload / f"{RECORD}.new", record.encoded())
        (folder := self._tensors / record.id).mkdir(exist_ok=True)
        for path in upload.glob(f"{record.version}.*"):
            path.replace(folder / path.name)
        sync_folder(folder)
        draft.replace(folder / RECORD)
        self._index[record.id] = record
        sync_folder(folder)
        sync_folder(self._tensors)

    def tidy(self, id: str) -> None:
        """Discards the files in a name's folder that its record does not name."""
        try:
            record = self._record(id, "")
        except GradserveError:
            # Without a record that can be read, any of the files may be the right one.
            return
        if record is None:
            self.discard(self._tensors / id)
            return
        for path in entries_of(self._tensors / id):
            if path.name != RECORD and path.stem != record.version:
                self.discard(path)

    def discard(self, path: Path) -> None:
        """Takes a file or a folder away at once. It is deleted when the `changing` block ends."""
        with suppress(FileNotFoundError):
            path.rename(self._trash / secrets.token_hex(16))

    def _record(self, id: str, title: str) -> Record | None:
        try:
            return decode_record((self._tensors / id / RECORD).read_bytes(), id, title)
        except (FileNotFoundError, NotADirectoryError):
            return None

    @contextmanager
    def _locked(self) -> Iterator[int]:
        # Each use opens the file anew, so that the lock holds among threads as among processes.
        with descriptor(self.path / "lock", os.O_RDWR | os.O_CREAT) as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)
            yield lock


def _restamp(lock: int) -> bytes:
    os.pwrite(lock, stamp := secrets.token_hex(16).encode(), 0)
    return stamp


def _unknown_name(name: str) -> UnknownRefError:
    detail = f"no tensor is named {quote(name)}, or it is private to another owner"
    return UnknownRefError(f"{detail}; client.tensors() lists those that this key can read", "name")
