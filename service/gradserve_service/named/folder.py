"""The data folder, in which each name has a folder with its record and its contents.

A name changes only when its record is renamed into place, or its folder is renamed away. So a
reader needs no lock, and a crash leaves the old contents or the new ones. Several servers may share
the folder. Everything here blocks, so none of it may run on the event loop.
"""

import errno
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
from gradserve_service.named.changes import Changes, Usage
from gradserve_service.named.contents import Contents
from gradserve_service.named.files import entries_of, sync_folder, write_synced
from gradserve_service.named.records import ID, Record, damaged, decode_record, id_of, title_of

RECORD, DISCARDED = "record.json", "gradserve-"


class DataFolder:
    def __init__(self, path: Path, has_one_owner: bool, queue_seconds: float) -> None:
        self.path, self._has_one_owner, self._queue_seconds = path, has_one_owner, queue_seconds
        self.uploads, self._tensors, self._trash = (
            path / name for name in ("uploads", "tensors", "trash")
        )
        self.changes = Changes(path / "gradserve.lock")
        self._usage = Usage(self.changes)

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
            why = "its name was deleted, is private to another owner, or is on another server"
        elif record.ref != ref:
            why = "its name has other contents now, which client.get(name) gives"
        else:
            return record
        raise UnknownRefError(f"the server does not hold {title}: {why}", field)

    def current(self, record: Record) -> Record | None:
        """Returns the name's record as it is now, or None if its contents have changed."""
        found = self._readable(record.id)
        return found if found and found.version == record.version else None

    def records(self) -> list[Record]:
        """Leaves out those that cannot be read, and logs them."""
        return [record for id in self._ids() if (record := self._readable(id))]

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
        with self.changes.locked(self._queue_seconds):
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
            with self.changes.noting(id := id_of(name)):
                self.discard(self._tensors / id)
            sync_folder(self._tensors)

    @contextmanager
    def changing(self, seconds: float | None = None) -> Iterator[None]:
        """Holds the lock for the block. It waits for `seconds`, or else for `queue_seconds`."""
        for folder in (self.path, self.uploads, self._tensors, self._trash):
            folder.mkdir(0o700, parents=True, exist_ok=True)
        try:
            with self.changes.locked(self._queue_seconds if seconds is None else seconds):
                yield
        finally:
            # Deleting a large file takes seconds, so it is done without the lock.
            for path in entries_of(self._trash, f"{DISCARDED}{ID}"):
                # Another thread or server may be deleting it too.
                with suppress(OSError):
                    shutil.rmtree(path) if path.is_dir() else path.unlink()

    # The following methods must be called in a `changing` block.

    def usage_of(self, owner: str) -> tuple[int, int]:
        """Returns the number of the owner's names, and their bytes."""
        self._usage.update(self._ids, self._readable)
        return self._usage.names[owner], self._usage.bytes[owner]

    def install(self, record: Record, upload: Path) -> None:
        """Gives the name this record, and any contents that are in the upload's folder."""
        # A new name's folder appears whole, so a folder without a record is always a damaged one.
        is_new = not (home := self._tensors / record.id).exists()
        (folder := upload / "whole" if is_new else home).mkdir(exist_ok=True)
        write_synced(draft := upload / f"{RECORD}.new", record.encoded())
        for path in upload.glob(f"{record.version}.*"):
            path.replace(folder / path.name)
        sync_folder(folder)
        with self.changes.noting(record.id):
            draft.replace(folder / RECORD)
            sync_folder(folder)
            if is_new:
                folder.rename(home)
        sync_folder(self._tensors)

    def tidy(self, id: str) -> None:
        """Discards the contents in a name's folder that its record does not name."""
        # Without a record that can be read, any of the files may be the right one.
        if record := self._readable(id):
            for path in entries_of(self._tensors / id, rf"{ID}\.(npy|sha256)"):
                if path.stem != record.version:
                    self.discard(path)

    def discard(self, path: Path) -> None:
        """Takes a file or a folder away at once. It is deleted when the `changing` block ends."""
        with suppress(FileNotFoundError):
            path.rename(self._trash / f"{DISCARDED}{secrets.token_hex(16)}")

    def _ids(self) -> list[str]:
        return [path.name for path in entries_of(self._tensors, ID)]

    def _readable(self, id: str) -> Record | None:
        try:
            return self._record(id, "a tensor")
        except GradserveError as error:
            log.error("unreadable record", extra={"cause": error.detail})
            return None

    def _record(self, id: str, title: str) -> Record | None:
        with suppress(FileNotFoundError, NotADirectoryError):
            return decode_record((self._tensors / id / RECORD).read_bytes(), id, title)
        # A record that has appeared since the failed read is from a concurrent put, not damage.
        names = [path.name for path in entries_of(self._tensors / id, ".*")]
        if names and RECORD not in names:
            raise damaged(title, id, "its record is missing")
        return None


def _unknown_name(name: str) -> UnknownRefError:
    detail = f"no tensor is named {quote(name)}, or it is private to another owner"
    return UnknownRefError(f"{detail}; client.tensors() lists those that this key can read", "name")
