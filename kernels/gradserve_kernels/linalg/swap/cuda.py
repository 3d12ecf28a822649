"""Launches the swaps."""

import cupy

from gradserve_kernels.linalg.stacks import check_faults, column_parts, launch
from gradserve_kernels.linalg.swap import BAD_PIVOT, PART_ELEMENTS, Swaps
from gradserve_kernels.linalg.swap.plan import kernels_for
from gradserve_kernels.runtime.cuda.launch import int64_struct
from gradserve_kernels.runtime.cuda.runtime import clear, copy, pace, start
from gradserve_kernels.runtime.job import Array


def run(spec: Swaps, pivots: Array, b: Array, out: Array) -> None:
    (kernel,) = kernels_for(b.dtype)
    copy(out, b)
    for matrices, columns in column_parts(len(b), spec.k, PART_ELEMENTS // spec.n):
        count, width = matrices.stop - matrices.start, columns.stop - columns.start
        pace(4 * count * width * spec.n)
        part = int64_struct(count, spec.n, spec.k, columns.start, width, spec.reverse)
        is_bad = clear(cupy.empty(count, "i4"))
        start(launch(kernel, count * width), part, pivots[matrices], out[matrices], is_bad)
        check_faults(is_bad.get(), matrices.start, spec.stack, BAD_PIVOT)
        del is_bad
