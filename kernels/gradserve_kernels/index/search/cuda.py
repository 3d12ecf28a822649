"""Launches the search."""

from gradserve_kernels.index.search.plan import kernels_for
from gradserve_kernels.runtime.cuda.slices import start_threads
from gradserve_kernels.runtime.job import Array


def run(is_right: bool, table: Array, values: Array, out: Array) -> None:
    (kernel,), length, k = kernels_for(table.dtype), table.shape[1], values.shape[1]
    work = 16 * length.bit_length()
    start_threads(kernel, out.size, work, table, values, out, length, k, int(is_right))
