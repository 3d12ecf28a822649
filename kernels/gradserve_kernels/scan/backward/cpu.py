"""Computes cumprod's gradient on the CPU. kernel.cu explains `before`, `own` and `after`.

Lanes are cut into tiles that stay in the cache. If a lane has several, a first pass finds what each
tile does to `before` and `after`, so that all tiles can then be finished independently.

runtime/lanes.py defines the terms lane, tile and span.
"""

from typing import Any

import numpy as np

from gradserve_kernels.runtime.compiling import compiling
from gradserve_kernels.runtime.cpu.numeric import flat, flat_input, narrow, times, wide_dtype, widen
from gradserve_kernels.runtime.cpu.threads import elements_in_hand, in_parallel, kernel
from gradserve_kernels.runtime.job import Array
from gradserve_kernels.runtime.lanes import ceil_div
from gradserve_kernels.scan.backward import CumprodGrad

TILE_ELEMENTS = 1 << 16
TILE_COLUMNS = 256
# With fewer lanes side by side than this, vector instructions lose to one lane at a time.
FEWEST_COLUMNS = 8


def run(scan: CumprodGrad, x: Array, out_grad: Array, x_grad: Array) -> None:
    slabs, length, stride = scan.lanes
    strips = ceil_div(stride, TILE_COLUMNS)
    width = ceil_div(stride, strips)
    rows = min(length, TILE_ELEMENTS // width)
    tiles = ceil_div(length, rows)
    cut = (length, stride, rows, width, tiles, strips)
    items = slabs * tiles * strips

    # This holds each tile's span, a product and a sum, which later become its `before` and `after`.
    spans = np.empty((2, slabs if tiles > 1 else 0, tiles, stride), wide_dtype(x.dtype))
    arguments = (flat_input(x), flat_input(out_grad), flat(x_grad), spans, cut, *scan[1:])
    work = _side_by_side if width >= FEWEST_COLUMNS else _one_by_one
    with compiling(work, x.dtype):
        work(0, 0, *arguments, True)
    if tiles > 1:
        in_parallel(work, items, x.size, *arguments, False)
        with compiling(_spans_to_carries, spans.dtype):
            _spans_to_carries(spans)
    in_parallel(work, items, x.size, *arguments, True)


def workspace(scan: CumprodGrad, x: Array, **others: Array) -> int:
    """Returns the bytes for each thread to keep one tile in the wide dtype."""
    return elements_in_hand(x.size, TILE_ELEMENTS) * wide_dtype(x.dtype).itemsize


@kernel
def _spans_to_carries(spans: Array) -> None:
    products, sums = spans[0], spans[1]
    slabs, tiles, stride = products.shape
    for slab in range(slabs):
        carry = np.zeros(stride, spans.dtype)
        for tile in range(tiles - 1, -1, -1):
            for column in range(stride):
                at = (slab, tile, column)
                sums[at], carry[column] = (
                    carry[column],
                    sums[at] + times(products[at], carry[column]),
                )
        carry[:] = 1
        for tile in range(tiles):
            for column in range(stride):
                at = (slab, tile, column)
                products[at], carry[column] = carry[column], times(carry[column], products[at])


@kernel
def _locate(item: int, cut: Any, reverse: bool) -> Any:
    """Returns a tile's slab, index along its lanes, first column, size, first offset and step."""
    length, stride, rows, width, tiles, strips = cut
    slab, tile, strip = item, 0, 0
    if tiles * strips > 1:
        slab, rest = divmod(item, tiles * strips)
        tile, strip = divmod(rest, strips)
    first, column = tile * rows, strip * width
    start = (slab * length + (length - 1 - first if reverse else first)) * stride + column
    size = (min(rows, length - first), min(width, stride - column))
    return slab, tile, column, size, start, -stride if reverse else stride


@kernel
def _step_back(factor: Any, grad: Any, after: Any, exclusive: bool) -> Any:
    """Returns an element's `own`, and the `after` that it passes to the previous element."""
    if exclusive:
        return after, times(factor, after) + grad
    return grad + after, times(factor, grad + after)


@kernel
def _one_by_one(
    first: int,
    last: int,
    x: Array,
    out_grad: Array,
    x_grad: Array,
    spans: Array,
    cut: Any,
    exclusive: bool,
    reverse: bool,
    finish: bool,
) -> None:
    own = np.empty(cut[2], spans.dtype)
    one, zero = np.ones(1, spans.dtype)[0], np.zeros(1, spans.dtype)[0]
    for item in range(first, last):
        slab, tile, _, (rows, columns), start, step = _locate(item, cut, reverse)
        for column in range(columns):
            before, after = one, zero
            if finish and spans.shape[1]:
                before, after = spans[0, slab, tile, column], spans[1, slab, tile, column]
            for row in range(rows - 1, -1, -1):
                # The index is unsigned, so that Numba skips its test for a negative one.
                at = np.uint64(start + column + row * step)
                factor = widen(x[at]).conjugate()
                own[np.uint64(row)], after = _step_back(
                    factor, widen(out_grad[at]), after, exclusive
                )
                if not finish:
                    before = times(before, factor)
            if not finish:
                spans[0, slab, tile, column], spans[1, slab, tile, column] = before, after
                continue
            for row in range(rows):
                at = np.uint64(start + column + row * step)
                x_grad[at] = narrow(times(before, own[row]), x_grad)
                before = times(before, widen(x[at]).conjugate())


@kernel
def _side_by_side(
    first: int,
    last: int,
    x: Array,
    out_grad: Array,
    x_grad: Array,
    spans: Array,
    cut: Any,
    exclusive: bool,
    reverse: bool,
    finish: bool,
) -> None:
    own = np.empty((cut[2], cut[3]), spans.dtype)
    before, after = np.empty(cut[3], spans.dtype), np.empty(cut[3], spans.dtype)
    for item in range(first, last):
        slab, tile, left, (rows, columns), start, step = _locate(item, cut, reverse)
        carried = finish and spans.shape[1] > 0
        for column in range(columns):
            before[column], after[column] = 1, 0
            if carried:
                before[column] = spans[0, slab, tile, left + column]
                after[column] = spans[1, slab, tile, left + column]
        for row in range(rows - 1, -1, -1):
            offset = np.uint64(start + row * step)
            for column in range(columns):
                at = offset + np.uint64(column)
                own[row, column], after[column] = _step_back(
                    widen(x[at]).conjugate(), widen(out_grad[at]), after[column], exclusive
                )
        for row in range(rows):
            offset = np.uint64(start + row * step)
            for column in range(columns):
                at = offset + np.uint64(column)
                if finish:
                    x_grad[at] = narrow(times(before[column], own[row, column]), x_grad)
                before[column] = times(before[column], widen(x[at]).conjugate())
        if not finish:
            for column in range(columns):
                spans[0, slab, tile, left + column] = before[column]
                spans[1, slab, tile, left + column] = after[column]
