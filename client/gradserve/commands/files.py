"""Reads and writes tensors in .npy, .npz and .safetensors files. Nothing is ever unpickled."""

import os
import zipfile
import zlib
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from shutil import disk_usage
from typing import Any

import numpy as np
import safetensors.numpy
from numpy.typing import NDArray
from safetensors import SafetensorError, safe_open

from gradserve_core.dtypes import BFLOAT16, DType, Shape, TensorType
from gradserve_core.errors import InvalidArgumentError

SUFFIXES = (".npy", ".npz", ".safetensors")
_UNREADABLE = (OSError, ValueError, EOFError, TypeError, AttributeError, SafetensorError)


def split(source: str) -> tuple[Path, str | None]:
    """Splits FILE:NAME into the path and the name. The name is None for a plain FILE."""
    for suffix in SUFFIXES:
        path, found, name = source.partition(f"{suffix}:")
        if found and not Path(source).exists():
            return Path(path + suffix), name
    return Path(source), None


def names_in(path: Path) -> list[str]:
    with _opened(path) as (names, _):
        return list(names)


def read(source: str, role: str | None = None) -> NDArray[Any]:
    """Reads the tensor that `source`, a FILE or a FILE:NAME, gives for the argument `role`.

    Without a NAME, it is the file's only tensor, or else the one that is named as the role.
    """
    path, name = split(source)
    with _opened(path) as (names, get):
        if name is None and role is None:
            name = names[0] if len(names) == 1 else None
        elif name is None:
            is_another_role = (
                names[0:1] == ["out_grad" if role == "x" else "x"] and path.suffix != ".npy"
            )
            name = names[0] if len(names) == 1 and not is_another_role else role
        if name not in names:
            listed = ", ".join(map(repr, names[:20]))
            has = f"{len(names)} tensors:" if name is None else f"no {name!r}, but"
            raise InvalidArgumentError(f"{path} has {has} {listed}; write {path}:NAME")
        array: NDArray[Any] = get(name)
    # NumPy's formats know bfloat16 only as two bytes.
    return array.view(BFLOAT16) if array.dtype == "V2" else array


def check_target(path: Path, count: int, dtype: DType) -> None:
    """Raises if the output cannot be written. Call it before computing, so no result is lost."""
    if path.suffix not in SUFFIXES or (path.suffix == ".npy" and count > 1):
        kinds = " or ".join(SUFFIXES[count > 1 :])
        raise InvalidArgumentError(f"{path} must be a {kinds} file, to hold {count} tensor(s)")
    if path.suffix == ".safetensors" and dtype.name == "complex128":
        raise InvalidArgumentError(f"safetensors has no complex128; make {path} a .npz file")
    if not (folder := Path(os.path.realpath(path)).parent).is_dir():
        raise InvalidArgumentError(f"cannot write {path}: its folder does not exist")
    if not os.access(folder, os.W_OK):
        raise InvalidArgumentError(f"cannot write {path}: its folder is read-only")


def write(path: Path, tensors: Mapping[str, NDArray[Any]]) -> None:
    with _draft_of(path) as draft:
        if path.suffix == ".safetensors":
            safetensors.numpy.save_file(dict(tensors), draft)
        elif path.suffix == ".npz":
            np.savez(draft, allow_pickle=False, **tensors)
        else:
            np.save(draft, next(iter(tensors.values())))


def write_mapped(
    path: Path, shape: Shape, dtype: DType, fill: Callable[[NDArray[Any]], object]
) -> None:
    """Writes a .npy file that may be larger than memory. `fill` writes the elements."""
    with _draft_of(path) as draft:
        # A full disk would kill the process as it wrote to the map.
        if (size := TensorType(shape, dtype).nbytes) > (free := disk_usage(draft).free):
            raise InvalidArgumentError(f"{path} needs {size:,} bytes, but its disk has {free:,}")
        fill(mapped := np.lib.format.open_memmap(draft, "w+", dtype, shape))
        mapped.flush()
        # Windows cannot rename a file that is mapped.
        del mapped


@contextmanager
def _draft_of(path: Path) -> Iterator[Path]:
    """Yields a file that replaces `path` once it is whole, and takes the mode of the old one.

    A symlink is followed.
    """
    target = Path(os.path.realpath(path))
    draft = target.with_name(f".{target.name}.{os.getpid()}.part{path.suffix}")
    try:
        # safetensors makes its files private, so the mode is that of a file made the usual way.
        draft.touch()
        mode = (target if target.exists() else draft).stat().st_mode
        yield draft
        draft.chmod(mode)
        draft.replace(target)
    except (OSError, SafetensorError) as error:
        raise InvalidArgumentError(f"cannot write {path}: {error}") from error
    finally:
        draft.unlink(missing_ok=True)


@contextmanager
def _opened(path: Path) -> Iterator[tuple[list[str], Any]]:
    """Yields the names of a file's tensors, and a function that reads one by name."""
    if path.suffix not in SUFFIXES:
        kinds = ", ".join(SUFFIXES)
        raise InvalidArgumentError(f"{path} is none of {kinds}; pickles such as .pt are never read")
    try:
        if path.suffix == ".safetensors":
            with safe_open(path, "np") as tensors:
                yield list(tensors.keys()), tensors.get_tensor
        elif path.suffix == ".npz":
            with path.open("rb") as file, np.lib.npyio.NpzFile(file) as archive:
                yield archive.files, archive.__getitem__
        else:
            yield [path.stem], lambda _: np.asarray(np.lib.format.open_memmap(path, "r"))
    except InvalidArgumentError:
        raise
    except (*_UNREADABLE, zipfile.BadZipFile, zlib.error) as error:
        cause = "it holds Python objects, which are never unpickled"
        cause = cause if "pickle" in str(error) or "objects" in str(error) else str(error)
        raise InvalidArgumentError(f"cannot read {path}: {cause}") from error
