"""Sorts rows with NumPy."""

from functools import partial

import numpy as np

from gradserve_kernels.index.sort import scratch_bytes
from gradserve_kernels.index.sort.merging import sort_in_pieces
from gradserve_kernels.runtime.cpu.chunks import Boxes, Index
from gradserve_kernels.runtime.cpu.threads import elements_in_hand, parallel_map
from gradserve_kernels.runtime.job import Array

# One call sorts this many elements at most, which takes under a tenth of a second.
PIECE = 1 << 19


def run(spec: None, x: Array, out: Array) -> None:
    rows, length = x.shape

    def sort(box: Index) -> None:
        out[box] = np.argsort(x[box], stable=True)

    if length <= PIECE:
        parallel_map(sort, Boxes([rows], PIECE // 4 // length), x.size)
        return
    for row, order in zip(x, out, strict=True):
        sort_in_pieces(np, row, order, PIECE, partial(parallel_map, elements=length))


def workspace(spec: None, x: Array, out: Array) -> int:
    """The scratch that is claimed for a GPU counts too, and covers much of a long row's merge."""
    rows, length = x.shape
    merging = 24 * length * (length > PIECE)
    return max(0, merging + 40 * elements_in_hand(x.size, PIECE) - scratch_bytes(rows, length))
