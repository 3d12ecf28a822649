"""Defines the record that describes a named tensor on disk, and the ids that come from it."""

import re
from hashlib import sha256
from typing import Any, Self

import msgspec

from gradserve_core.dtypes import NAMES, SPELLINGS, TensorType
from gradserve_core.errors import DamagedTensorError, GradserveError, quote

FORMAT = 1
ID_LENGTH = 32
ID = f"[0-9a-f]{{{ID_LENGTH}}}"
# A named tensor's ref is the id of its name, and then the version of its contents.
_REF = re.compile(f"{ID}-{ID}")


class Record(msgspec.Struct, frozen=True):
    """`checksum` is the SHA-256 of the file that lists each part's SHA-256.

    `version` is a hash of the name, the type and that checksum, so it stands for the contents.
    `seal` is a hash of the version, the owner and `shared`, so that damage to any field shows.
    """

    format: int
    name: str
    owner: str
    shared: bool
    dtype: str
    shape: tuple[int, ...]
    checksum: str
    version: str
    seal: str

    @classmethod
    def of(cls, name: str, owner: str, shared: bool, type: TensorType, checksums: bytes) -> Self:
        contents = NAMES[type.dtype], type.shape, sha256(checksums).hexdigest()
        return cls(FORMAT, name, owner, shared, *contents, "", "").with_hashes()

    def with_hashes(self) -> Self:
        version = _hash(self.name, self.dtype, ",".join(map(str, self.shape)), self.checksum)
        seal = _hash(version, self.owner, "true" if self.shared else "false")
        return msgspec.structs.replace(self, version=version, seal=seal)

    @property
    def id(self) -> str:
        return id_of(self.name)

    @property
    def ref(self) -> str:
        return f"{self.id}-{self.version}"

    @property
    def type(self) -> TensorType:
        return TensorType(self.shape, SPELLINGS[self.dtype])

    @property
    def described(self) -> dict[str, Any]:
        """This is how a reply describes the tensor."""
        return {
            "ref": self.ref,
            "name": self.name,
            "dtype": self.dtype,
            "shape": self.shape,
            "bytes": self.type.nbytes,
            "owner": self.owner,
            "shared": self.shared,
        }

    def is_readable_by(self, owner: str) -> bool:
        return self.shared or owner == self.owner

    def encoded(self) -> bytes:
        return msgspec.json.format(msgspec.json.encode(self)) + b"\n"


class _Format(msgspec.Struct):
    format: int


def decode_record(data: bytes, id: str, title: str) -> Record:
    """Reads the record that was stored under `id`. Errors call the tensor `title`."""
    try:
        if (found := msgspec.json.decode(data, type=_Format).format) > FORMAT:
            detail = f"{title} is stored in format {found}, by a newer gradserve"
            raise GradserveError(f"{detail}; upgrade this server")
        record = msgspec.json.decode(data, type=Record)
    except (msgspec.DecodeError, UnicodeError) as error:
        raise damaged(title, id, "its record cannot be read") from error
    if record.id != id or record != record.with_hashes():
        raise damaged(title, id, "its record has been changed")
    return record


def damaged(title: str, id: str, why: str) -> DamagedTensorError:
    detail = f"{title} is damaged on the server's disk: {why}"
    return DamagedTensorError(f"{detail}. Put it again, or restore tensors/{id} from a backup")


def title_of(name: str) -> str:
    return f"the tensor {quote(name)}"


def id_of(name: str) -> str:
    """A name's folder is called by this hash, so that no name is ever used as a path."""
    return _hash(name)


def is_named(ref: str) -> bool:
    return len(ref) > ID_LENGTH and _REF.fullmatch(ref) is not None


def _hash(*lines: str) -> str:
    return sha256("\n".join(lines).encode()).hexdigest()[:ID_LENGTH]
