"""Launches the scatter's kernels."""

from collections.abc import Callable

import cupy

from gradserve_core.dtypes import real_dtype
from gradserve_kernels.index.scatter import Op, Sizes, plan
from gradserve_kernels.index.scatter.plan import FAN
from gradserve_kernels.index.sort import cuda as sort
from gradserve_kernels.runtime.cuda.launch import int64_struct
from gradserve_kernels.runtime.cuda.runtime import clear, scratch
from gradserve_kernels.runtime.cuda.slices import start_threads
from gradserve_kernels.runtime.job import Array
from gradserve_kernels.runtime.lanes import ceil_div

# Reading or writing a random place takes about this long, in the units of `Job.work`.
WORK_PER_VALUE = 32


def run(op: Op, x: Array, indices: Array, out: Array) -> None:
    sizes = Sizes.of(x, out)

    def start(name: str, threads: int, values_each: int, *arguments: object) -> None:
        kernel = plan.kernel(name, op, real_dtype(x.dtype))
        work = WORK_PER_VALUE * values_each
        start_threads(kernel, threads, work, int64_struct(*sizes), *arguments)

    if op == "put":
        start("put", sizes.slabs * sizes.k * sizes.inner, 1, x, indices, clear(out))
    elif parts := plan.private_copies(sizes):
        _through_copies(start, sizes, parts, x, indices, out)
    else:
        _through_sorting(start, sizes, x, indices, out)


def _through_copies(
    start: Callable[..., None], sizes: Sizes, parts: int, x: Array, indices: Array, out: Array
) -> None:
    copies, each = scratch(8 * parts * sizes.cells), sizes.rows + sizes.k // parts
    start("fill_copies", sizes.slabs * parts * sizes.inner, each, x, indices, copies, parts)
    left = parts
    while left > FAN:
        kept = ceil_div(left, FAN)
        start("join_copies", sizes.cells * kept, FAN, copies, parts, left, kept)
        left = kept
    start("store_copies", sizes.cells, left, copies, parts, left, out)


def _through_sorting(
    start: Callable[..., None], sizes: Sizes, x: Array, indices: Array, out: Array
) -> None:
    order = cupy.empty(indices.shape, "i8")
    sort.run(None, indices, order)
    segments = clear(scratch(16 * sizes.batch * sizes.rows))
    given = (int64_struct(*sizes), indices, order, segments)
    start_threads(plan.MARK_SEGMENTS, indices.size, 2 * WORK_PER_VALUE, *given)
    lanes, counts = sizes.slabs * sizes.inner, plan.chunk_counts(sizes.k)
    tree = scratch(8 * max(1, lanes * sum(counts)))
    for level, count in enumerate(counts, 1):
        start("join_chunks", lanes * count, FAN, x, indices, order, tree, level)
    start("join_segments", sizes.cells, 1 + sizes.k // sizes.rows, x, order, segments, tree, out)
