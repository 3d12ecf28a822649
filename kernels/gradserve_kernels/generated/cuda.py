"""Loads a generated kernel on its first use, and launches it in slices of tiles."""

from collections.abc import Sequence
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

import cupy

from gradserve_kernels.generated import ENTRY, FINISH, Generated
from gradserve_kernels.runtime.compiling import loading
from gradserve_kernels.runtime.cuda.launch import SLICE_WORK, int64_struct, round_up
from gradserve_kernels.runtime.cuda.runtime import limits, pace, scratch
from gradserve_kernels.runtime.job import Array
from gradserve_kernels.runtime.lanes import ceil_div

# These are rows.cuh's FINISH_THREADS and FINISH_PLACES.
FINISH_THREADS, FINISH_PLACES = 256, 4


class _Loaded(NamedTuple):
    rows: Any
    finish: Any
    blocks: int


# CuPy unloads a module when its last function is gone.
_loaded: WeakKeyDictionary[Generated, _Loaded] = WeakKeyDictionary()


def run(kernel: Generated, literals: Sequence[float] = (), **tensors: Array) -> None:
    rows, finish, blocks = _loaded.get(kernel) or _loaded.setdefault(kernel, _load(kernel))
    partials = scratch(8 * kernel.width * (blocks + 1))
    addresses = [partials.data.ptr, *(tensors[name].data.ptr for name in kernel.parameters)]
    words = [*addresses, *kernel.literal_words(literals)]
    step = round_up(max(1, kernel.tiles * SLICE_WORK // kernel.work), blocks)
    finishers = sum(ceil_div(each.size, FINISH_PLACES) for each in kernel.totals)
    for first in range(0, kernel.tiles, step):
        if first:
            pace(SLICE_WORK)
        arguments = int64_struct(first, min(first + step, kernel.tiles), *words)
        rows((blocks,), (kernel.threads,), (arguments,))
        if finishers:
            finish((finishers,), (FINISH_THREADS,), (arguments, blocks))


def _load(kernel: Generated) -> _Loaded:
    with loading():
        module = cupy.cuda.function.Module()
        module.load(kernel.binary)
        rows, finish = module.get_function(ENTRY), module.get_function(FINISH)
        each = cupy.cuda.driver.occupancyMaxActiveBlocksPerMultiprocessor(
            rows.ptr, kernel.threads, 0
        )
    # All blocks run at once, and each takes every so many tiles.
    return _Loaded(rows, finish, min(kernel.most_blocks, each * limits().multiprocessors))
