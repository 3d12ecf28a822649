"""Scatters on the CPU. The threads divide up the tables, and the indices of a small table."""

import numpy as np

from gradserve_core.dtypes import DType, real_dtype
from gradserve_kernels.index.scatter import Op, Sizes
from gradserve_kernels.runtime.compiling import compiling
from gradserve_kernels.runtime.cpu.chunks import CHUNK_ELEMENTS, Boxes, Index, fill
from gradserve_kernels.runtime.cpu.numeric import flat_input
from gradserve_kernels.runtime.cpu.threads import (
    SLICE_ELEMENTS,
    elements_in_hand,
    in_parallel,
    kernel,
    parallel_map,
)
from gradserve_kernels.runtime.job import Array
from gradserve_kernels.runtime.lanes import ceil_div
from gradserve_kernels.runtime.supervision import checkpoint

MOST_PARTS = 16
ADD, MAX, PUT = range(3)


def run(op: Op, x: Array, indices: Array, out: Array) -> None:
    sizes, dtype = Sizes.of(x, out), real_dtype(x.dtype)
    parts, total_dtype = _layout(op, sizes, dtype)
    table = out.reshape(-1).view(dtype)
    is_direct = (parts, total_dtype) == (1, dtype)
    totals = table if is_direct else np.empty(parts * table.size, total_dtype)
    lowest = np.iinfo(dtype).min if dtype.kind == "i" else -np.inf
    fill(totals, np.array(lowest if op == "max" else 0, total_dtype))
    code, share = ("add", "max", "put").index(op), ceil_div(sizes.k, parts)
    arguments = (flat_input(x).view(dtype), flat_input(indices), totals, (*sizes, share, code))
    step = max(1, SLICE_ELEMENTS // sizes.inner)

    def work(first: int, last: int) -> None:
        for top in range(0, share, step):
            checkpoint()
            _scatter(first, last, top, min(top + step, share), *arguments)

    def join(box: Index) -> None:
        combine = np.maximum if op == "max" else np.add
        table[box] = combine.reduce(totals.reshape(parts, -1)[:, box[0]])

    with compiling(_scatter, dtype, total_dtype):
        _scatter(0, 0, 0, 0, *arguments)
    in_parallel(work, parts * sizes.slabs, x.size)
    if not is_direct:
        parallel_map(join, Boxes([table.size], CHUNK_ELEMENTS), totals.size)


def workspace(op: Op, x: Array, indices: Array, out: Array) -> int:
    sizes, dtype = Sizes.of(x, out), real_dtype(x.dtype)
    parts, total_dtype = _layout(op, sizes, dtype)
    if (parts, total_dtype) == (1, dtype):
        return 0
    return 8 * (parts * sizes.cells + elements_in_hand(sizes.cells, CHUNK_ELEMENTS))


def _layout(op: Op, sizes: Sizes, dtype: DType) -> tuple[int, DType]:
    """Returns how many parts the indices are cut into, and the dtype of each part's own table.

    The number of threads plays no part, so every machine adds in the same order.
    """
    if op == "put":
        return 1, dtype
    worthwhile = min(sizes.k // (8 * sizes.rows), sizes.k * sizes.inner // CHUNK_ELEMENTS)
    parts = max(1, min(MOST_PARTS // sizes.slabs, worthwhile))
    return parts, np.dtype("f8") if op == "add" and dtype.kind == "f" else dtype


@kernel
def _scatter(
    first: int,
    last: int,
    top: int,
    bottom: int,
    x: Array,
    indices: Array,
    totals: Array,
    options: tuple[int, ...],
) -> None:
    """An item is one part of one slab. This takes each item's indices from `top` to `bottom`."""
    slabs, batch, k, rows, inner, share, op = options
    for item in range(first, last):
        part, slab = divmod(item, slabs)
        own_indices = slab % batch * k
        for j in range(part * share + top, min(part * share + bottom, k)):
            # The positions are unsigned, so that Numba skips its test for a negative one.
            row = indices[np.uint64(own_indices + j)]
            source, target = (slab * k + j) * inner, (item * rows + row) * inner
            for column in range(inner):
                value, at = x[np.uint64(source + column)], np.uint64(target + column)
                if op == ADD:
                    totals[at] += value
                elif op == PUT or value > totals[at] or value != value:
                    totals[at] = value
