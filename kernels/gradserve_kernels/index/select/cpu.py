"""Selects on the CPU. Each row of the output is a heap, whose root is the worst position kept."""

from typing import Any

import numpy as np

from gradserve_kernels.index.select import FEW
from gradserve_kernels.runtime.compiling import compiling
from gradserve_kernels.runtime.cpu.numeric import flat_input
from gradserve_kernels.runtime.cpu.threads import SLICE_ELEMENTS, in_parallel, kernel
from gradserve_kernels.runtime.job import Array
from gradserve_kernels.runtime.supervision import checkpoint


def run(largest: bool, x: Array, out: Array) -> None:
    (rows, length), depth = x.shape, out.shape[1].bit_length()
    arguments = (flat_input(x).reshape(x.shape), out, largest)
    step = SLICE_ELEMENTS // depth

    def work(first: int, last: int) -> None:
        for start in range(0, length, step):
            checkpoint()
            _select(first, last, start, min(start + step, length), *arguments)

    with compiling(_select, x.dtype):
        _select(0, 0, 0, 0, *arguments)
    in_parallel(work, rows, x.size * depth)


def workspace(largest: bool, **tensors: Array) -> int:
    return 0


@kernel
def _beats(a: Any, b: Any, largest: bool) -> Any:
    if largest:
        return not (a <= b or b != b)
    return not (b <= a or a != a)


@kernel
def _is_worse(row: Array, one: int, other: int, largest: bool) -> Any:
    if one > other:
        return not _beats(row[one], row[other], largest)
    return _beats(row[other], row[one], largest)


@kernel
def _replace_root(row: Array, heap: Array, size: int, new: int, largest: bool) -> None:
    at = 0
    while 2 * at + 1 < size:
        child = 2 * at + 1
        if child + 1 < size and _is_worse(row, heap[child + 1], heap[child], largest):
            child += 1
        if not _is_worse(row, heap[child], new, largest):
            break
        heap[at], at = heap[child], child
    heap[at] = new


@kernel
def _select(
    first: int, last: int, start: int, end: int, x: Array, out: Array, largest: bool
) -> None:
    """Offers each row's elements from `start` to `end` to its heap."""
    k = out.shape[1]
    for number in range(first, last):
        row, heap = x[number], out[number]
        for new in range(start, min(end, k)):
            at = new
            while at and _is_worse(row, new, heap[(at - 1) // 2], largest):
                heap[at], at = heap[(at - 1) // 2], (at - 1) // 2
            heap[at] = new
        worst = row[heap[0]]
        for new in range(max(start, k), end):
            # The position is unsigned, so that Numba skips its test for a negative one.
            if _beats(row[np.uint64(new)], worst, largest):
                _replace_root(row, heap, k, new, largest)
                worst = row[heap[0]]
        if end == len(row) and k <= FEW:
            for size in range(k - 1, 0, -1):
                moved, heap[size] = heap[size], heap[0]
                _replace_root(row, heap, size, moved, largest)
