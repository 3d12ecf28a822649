"""Sorts rows with CuPy, whose sort is stable."""

from collections.abc import Callable, Sequence

import cupy

from gradserve_kernels.index.sort.merging import sort_in_pieces
from gradserve_kernels.runtime.compiling import compiling
from gradserve_kernels.runtime.cuda.launch import SLICE_WORK
from gradserve_kernels.runtime.cuda.runtime import copy, pace
from gradserve_kernels.runtime.job import Array

# One call sorts this many elements at most, which takes about a millisecond on an H100.
PIECE = 1 << 23


def run(spec: None, x: Array, out: Array) -> None:
    rows, length = x.shape
    if length > PIECE:
        for row, order in zip(x, out, strict=True):
            sort_in_pieces(cupy, row, order, PIECE, _for_each)
        return
    for first in range(0, rows, step := PIECE // length):
        if first:
            pace(SLICE_WORK)
        part = slice(first, first + step)
        with compiling(__name__, x.dtype):
            copy(out[part], cupy.ascontiguousarray(cupy.argsort(x[part])))


def _for_each(function: Callable[[int], None], starts: Sequence[int]) -> None:
    for start in starts:
        pace(SLICE_WORK)
        with compiling(__name__, function.__name__):
            function(start)
