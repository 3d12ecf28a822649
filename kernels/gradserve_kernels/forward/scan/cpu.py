"""Cumulative sums and products on the CPU. Threads share out the lanes."""

from typing import Any

import numpy as np

from gradserve_kernels.compiling import compiling
from gradserve_kernels.cpu.numeric import flat, flat_input, narrow, times, wide_dtype, widen
from gradserve_kernels.cpu.threads import in_parallel, kernel
from gradserve_kernels.forward.scan import Scan
from gradserve_kernels.job import Array
from gradserve_kernels.lanes import ceil_div

COLUMNS = 256


def run(scan: Scan, x: Array, out: Array) -> None:
    slabs, length, stride = scan.lanes
    is_product, strips = scan.monoid == "Products", ceil_div(stride, COLUMNS)
    identity = np.full(1, is_product, wide_dtype(x.dtype))
    options = (length, stride, strips, is_product, scan.exclusive, scan.reverse)
    with compiling(_scan, x.dtype):
        in_parallel(_scan, slabs * strips, x.size, flat_input(x), flat(out), identity, options)


@kernel
def _scan(first: int, last: int, x: Array, out: Array, identity: Array, options: Any) -> None:
    length, stride, strips, is_product, exclusive, reverse = options
    totals = np.empty(COLUMNS, identity.dtype)
    for item in range(first, last):
        slab, strip = divmod(item, strips)
        columns = min(COLUMNS, stride - strip * COLUMNS)
        totals[:columns] = identity[0]
        for row in range(length):
            start = (slab * length + (length - 1 - row if reverse else row)) * stride
            for column in range(columns):
                # Unsigned, so that Numba skips its test for a negative index.
                at = np.uint64(start + strip * COLUMNS + column)
                before, element = totals[column], widen(x[at])
                after = totals[column] = times(before, element) if is_product else before + element
                out[at] = narrow(before if exclusive else after, out)
