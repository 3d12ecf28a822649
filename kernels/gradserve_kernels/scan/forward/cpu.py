"""Computes scans on the CPU. The threads divide up the lanes.

runtime/lanes.py defines the term lane. A strip is up to COLUMNS lanes that lie side by side.
"""

from typing import Any

import numpy as np

from gradserve_kernels.runtime.compiling import compiling
from gradserve_kernels.runtime.cpu.numeric import flat, flat_input, narrow, times, wide_dtype, widen
from gradserve_kernels.runtime.cpu.threads import SLICE_ELEMENTS, THREADS, in_parallel, kernel
from gradserve_kernels.runtime.job import Array
from gradserve_kernels.runtime.lanes import ceil_div
from gradserve_kernels.runtime.supervision import checkpoint
from gradserve_kernels.scan.forward import Scan

COLUMNS = 256


def run(scan: Scan, x: Array, out: Array, addend: Array = None) -> None:
    slabs, length, stride = scan.lanes
    is_product, strips = scan.monoid == "Products", ceil_div(stride, COLUMNS)
    identity = np.full(1, is_product, wide_dtype(x.dtype))
    options = (length, stride, strips, is_product, addend is not None, scan.exclusive, scan.reverse)
    arguments = (
        flat_input(x),
        flat_input(x if addend is None else addend),
        flat(out),
        identity,
        options,
    )
    rows = SLICE_ELEMENTS // min(stride, COLUMNS)

    def work(first: int, last: int) -> None:
        totals = np.empty(COLUMNS, identity.dtype)
        if length <= rows:
            _scan(first, last, 0, length, totals, *arguments)
            return
        for item in range(first, last):
            for top in range(0, length, rows):
                checkpoint()
                _scan(item, item + 1, top, min(top + rows, length), totals, *arguments)

    with compiling(_scan, x.dtype):
        _scan(0, 0, 0, 0, identity, *arguments)
    in_parallel(work, slabs * strips, x.size)


def workspace(scan: Scan, **tensors: Array) -> int:
    return THREADS * COLUMNS * 16


@kernel
def _scan(
    first: int,
    last: int,
    top: int,
    bottom: int,
    totals: Array,
    x: Array,
    addend: Array,
    out: Array,
    identity: Array,
    options: Any,
) -> None:
    """Scans the rows from `top` to `bottom`. `totals` carries a strip from one call to the next."""
    length, stride, strips, is_product, is_recurrence, exclusive, reverse = options
    for item in range(first, last):
        slab, strip = divmod(item, strips)
        columns = min(COLUMNS, stride - strip * COLUMNS)
        if top == 0:
            totals[:columns] = identity[0]
        for row in range(top, bottom):
            start = (slab * length + (length - 1 - row if reverse else row)) * stride
            for column in range(columns):
                # The index is unsigned, so that Numba skips its test for a negative one.
                at = np.uint64(start + strip * COLUMNS + column)
                before, element = totals[column], widen(x[at])
                if is_recurrence:
                    after = times(before, element) + widen(addend[at])
                else:
                    after = times(before, element) if is_product else before + element
                totals[column] = after
                out[at] = narrow(before if exclusive else after, out)
