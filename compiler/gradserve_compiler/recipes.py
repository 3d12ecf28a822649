"""Finds a prepared program in the disk cache, or else has a worker process compile it."""

import pickle
from functools import cached_property, partial
from hashlib import sha256
from typing import NamedTuple

from gradserve_compiler.disk_cache import DiskCache
from gradserve_compiler.long_programs import SentSteps
from gradserve_compiler.plans import Request
from gradserve_compiler.prepared import Prepared, Target, prepare
from gradserve_compiler.worker import NeedsProcessError
from gradserve_core.dtypes import NAMES
from gradserve_core.options import pack_options

# One unit of `Prepared.size` takes about this much memory.
BYTES_PER_UNIT = 3500


class Compiled(NamedTuple):
    """`nbytes` is an estimate of the memory that the program takes, its machine code included."""

    prepared: Prepared
    nbytes: int


class Recipe:
    """All that a prepared program depends on. That leaves out the elements of its constants."""

    def __init__(self, request: Request, steps: SentSteps, target: Target) -> None:
        self._request, self._steps, self._target = request, steps, target

    @cached_property
    def digest(self) -> bytes:
        """A hash of what the caller sent, which is the same on every server."""
        types = {name: (x.shape, NAMES[x.dtype]) for name, x in self._request.tensors.items()}
        rest = pack_options({**self._request.options, "types": types})
        return sha256(self._steps.digest + rest).digest()

    def compiled(self, cache: DiskCache, owner: int) -> Compiled:
        """Raises NeedsProcessError unless the cache has it. That error's `read` gives it then."""
        request, steps = self._request, self._steps
        server = repr((request.max_steps, request.block_bytes, self._target))
        name = sha256(self.digest + server.encode()).hexdigest()
        if (cached := cache.load(owner, name)) and (found := _loaded_if_possible(cached)):
            return found

        def finish(data: bytes) -> Compiled:
            cache.save(owner, name, data)
            return _loaded(data)

        work = partial(_compile, request, steps.copied(), self._target)
        raise NeedsProcessError("compiling", work, steps.least_memory, finish)


def _compile(request: Request, steps: SentSteps, target: Target) -> bytes:
    return pickle.dumps(prepare(request, steps.decoded(), target))


def _loaded(data: bytes) -> Compiled:
    prepared: Prepared = pickle.loads(data)
    return Compiled(prepared, len(data) + BYTES_PER_UNIT * prepared.size)


def _loaded_if_possible(data: bytes) -> Compiled | None:
    try:
        return _loaded(data)
    except Exception:
        # A file from before a library's upgrade can raise anything.
        return None
