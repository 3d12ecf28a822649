"""Sorts short rows in shared memory, and long ones with CuPy, whose sort is stable."""

from collections.abc import Callable, Sequence

import cupy

from gradserve_kernels.index.sort import LARGEST_PIECE, TILE
from gradserve_kernels.index.sort.merging import sort_in_pieces
from gradserve_kernels.index.sort.plan import kernels_for
from gradserve_kernels.runtime.compiling import compiling
from gradserve_kernels.runtime.cuda.grid import FLAT_THREADS
from gradserve_kernels.runtime.cuda.launch import SLICE_WORK
from gradserve_kernels.runtime.cuda.runtime import copy, pace
from gradserve_kernels.runtime.cuda.slices import start_threads
from gradserve_kernels.runtime.job import Array
from gradserve_kernels.runtime.lanes import ceil_div

PIECE = LARGEST_PIECE
# This is the work of one thread of kernel.cu on the longest rows, in the units of `Job.work`.
WORK_PER_THREAD = 4096


def run(spec: None, x: Array, out: Array) -> None:
    rows, length = x.shape
    if length > PIECE:
        for row, order in zip(x, out, strict=True):
            sort_in_pieces(cupy, _keys(row), order, PIECE, _for_each)
    elif length > TILE:
        _sort_with_cupy(x, out)
    else:
        (kernel, _), bits = kernels_for(x.dtype), (length - 1).bit_length()
        threads = ceil_div(rows, TILE >> bits) * FLAT_THREADS
        start_threads(kernel, threads, WORK_PER_THREAD, x, out, rows, length, bits)


def _sort_with_cupy(x: Array, out: Array) -> None:
    rows, length = x.shape
    for first in range(0, rows, step := PIECE // length):
        if first:
            pace(SLICE_WORK)
        # CuPy sorts a vector much faster than a matrix of one row.
        part = first if min(step, rows - first) == 1 else slice(first, first + step)
        keys = _keys(x[part])
        with compiling(__name__, keys.dtype, keys.ndim):
            copy(out[part], cupy.ascontiguousarray(cupy.argsort(keys)))
        del keys


def _keys(x: Array) -> Array:
    keys, (_, kernel) = cupy.empty(x.shape, f"u{x.itemsize}"), kernels_for(x.dtype)
    start_threads(kernel, x.size, 4, x, keys)
    return keys


def _for_each(function: Callable[[int], None], starts: Sequence[int]) -> None:
    for start in starts:
        pace(SLICE_WORK)
        with compiling(__name__, function.__name__):
            function(start)
