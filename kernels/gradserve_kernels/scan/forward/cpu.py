"""Computes scans on the CPU. The threads divide up the lanes.

runtime/lanes.py defines the term lane. A strip is up to COLUMNS lanes that lie side by side.
"""

from collections.abc import Callable
from typing import Any

import numpy as np
from numba import types

from gradserve_kernels.runtime.compiling import compiling
from gradserve_kernels.runtime.cpu.numeric import flat, flat_input, narrow, times, wide_dtype, widen
from gradserve_kernels.runtime.cpu.threads import (
    SLICE_ELEMENTS,
    THREADS,
    implements,
    in_parallel,
    kernel,
)
from gradserve_kernels.runtime.job import Array
from gradserve_kernels.runtime.lanes import ceil_div
from gradserve_kernels.runtime.supervision import checkpoint
from gradserve_kernels.scan.forward import Scan

COLUMNS = 256
MONOIDS = ("Sums", "Products", "Maxima", "Recurrence")
SUMS, PRODUCTS, MAXIMA, RECURRENCE = range(4)


def run(scan: Scan, x: Array, out: Array, addend: Array = None) -> None:
    slabs, length, stride = scan.lanes
    monoid, strips = MONOIDS.index(scan.monoid), ceil_div(stride, COLUMNS)
    lowest = 2**63 if x.dtype.kind == "i" else -np.inf
    identity = np.full(1, lowest if monoid == MAXIMA else monoid == PRODUCTS, wide_dtype(x.dtype))
    options = (length, stride, strips, monoid, scan.exclusive, scan.reverse)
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


def _greater(a: Any, b: Any) -> Any:
    """Compares wide values, of which a NaN is the greatest. It works only inside a kernel."""
    raise NotImplementedError


@implements(_greater)
def _greater_by_type(a: Any, b: Any) -> Callable[[Any, Any], Any]:
    if isinstance(a, types.Integer):
        return lambda a, b: a if np.int64(a) > np.int64(b) else b
    # Complex numbers have no maxima, but the kernel is compiled for them too.
    return lambda a, b: a if a.real > b.real or a != a else b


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
    length, stride, strips, monoid, exclusive, reverse = options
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
                if monoid == SUMS:
                    after = before + element
                elif monoid == PRODUCTS:
                    after = times(before, element)
                elif monoid == MAXIMA:
                    after = _greater(before, element)
                else:
                    after = times(before, element) + widen(addend[at])
                totals[column] = after
                out[at] = narrow(before if exclusive else after, out)
