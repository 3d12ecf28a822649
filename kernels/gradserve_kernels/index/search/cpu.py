"""Searches by bisection on the CPU."""

import numpy as np

from gradserve_kernels.runtime.compiling import compiling
from gradserve_kernels.runtime.cpu.numeric import flat, flat_input
from gradserve_kernels.runtime.cpu.threads import in_parallel, kernel
from gradserve_kernels.runtime.job import Array


def run(is_right: bool, table: Array, values: Array, out: Array) -> None:
    length, k = table.shape[1], values.shape[1]
    arguments = (flat_input(table), flat_input(values), flat(out), length, k, is_right)
    with compiling(_search, table.dtype):
        _search(0, 0, *arguments)
    in_parallel(_search, out.size, out.size * length.bit_length(), *arguments)


def workspace(is_right: bool, **tensors: Array) -> int:
    return 0


@kernel
def _search(
    first: int,
    last: int,
    table: Array,
    values: Array,
    out: Array,
    length: int,
    k: int,
    is_right: bool,
) -> None:
    for at in range(first, last):
        value, start = values[at], at // k * length
        low, high = 0, length
        while low < high:
            middle = (low + high) >> 1
            entry = table[np.uint64(start + middle)]
            if is_right:
                is_before = (entry <= value) | (value != value)
            else:
                is_before = (entry < value) | ((value != value) & (entry == entry))
            low, high = (middle + 1, high) if is_before else (low, middle)
        out[at] = low
