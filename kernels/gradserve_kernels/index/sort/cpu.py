"""Sorts on the CPU, by a radix sort of integer keys.

It is several times as fast as NumPy's stable sort, and a long row can be stopped between pieces.
"""

from typing import Any

import numpy as np

from gradserve_kernels.index.sort import scratch_bytes
from gradserve_kernels.runtime.compiling import compiling
from gradserve_kernels.runtime.cpu.numeric import flat_input
from gradserve_kernels.runtime.cpu.threads import THREADS, in_parallel, kernel, parallel_map
from gradserve_kernels.runtime.job import Array
from gradserve_kernels.runtime.lanes import ceil_div

# One call takes this many elements of a row at most, which lasts a few milliseconds.
PIECE = 1 << 17
# Up to this length, counting the keys that go before each one is faster.
SHORT_ROW = 128
DIGIT_BITS = 11
SIGN, NAN_KEY = np.uint64(1 << 63), np.uint64(0xFFFF << 48)


def run(spec: None, x: Array, out: Array) -> None:
    rows, is_float = flat_input(x).reshape(x.shape), x.dtype.kind == "f"
    if x.shape[1] <= PIECE:
        with compiling(_sort_rows, x.dtype):
            _sort_rows(0, 0, rows, out, is_float)
        in_parallel(_sort_rows, len(x), 8 * x.size, rows, out, is_float)
        return
    with compiling(_sort_long_row, x.dtype):
        # Two unequal keys reach every kernel.
        _sort_long_row(flat_input(np.arange(2, dtype=x.dtype)), np.empty(2, np.int64), is_float)
    for row, order in zip(rows, out, strict=True):
        _sort_long_row(row, order, is_float)


def workspace(spec: None, x: Array, out: Array) -> int:
    """The scratch that is claimed for a GPU counts too, and covers most of a long row's needs."""
    rows, length = x.shape
    each = 24 * length + (24 << DIGIT_BITS) * ceil_div(length, PIECE)
    return max(
        0, each * (1 if length > PIECE else min(rows, THREADS)) - scratch_bytes(rows, length)
    )


def _sort_long_row(row: Array, out: Array, is_float: bool) -> None:
    """The threads divide up the pieces of each pass."""
    pieces = [slice(start, start + PIECE) for start in range(0, len(row), PIECE)]
    keys, spare_keys = np.empty(len(row), np.uint64), np.empty(len(row), np.uint64)
    order, spare_order = out, np.empty_like(out)
    counts = np.empty((len(pieces), 1 << DIGIT_BITS), np.int64)

    def for_each(function: Any) -> list[Any]:
        return parallel_map(lambda n: function(pieces[n], n), range(len(pieces)), len(row))

    found = for_each(lambda at, n: _make_keys(row[at], keys[at], order[at], at.start, is_float))
    lows, highs, used = np.array(found, np.uint64).T
    least = lows.min()
    lowest, end = _bits_in_use(highs.max() - least, np.bitwise_or.reduce(used))

    def count(at: slice, n: int) -> None:
        _count(keys[at], least, shift, counts[n])

    def move(at: slice, n: int) -> None:
        _move(keys[at], order[at], least, shift, counts[n], spare_keys, spare_order)

    for shift in range(lowest, end, DIGIT_BITS):  # noqa: B007
        for_each(count)
        # A piece's keys with a digit go behind all lower digits, and behind earlier pieces' keys.
        counts[...] = counts.T.cumsum().reshape(-1, len(pieces)).T - counts
        for_each(move)
        keys, spare_keys, order, spare_order = spare_keys, keys, spare_order, order
    if order is not out:
        for_each(lambda at, n: np.copyto(out[at], order[at]))


@kernel
def _make_keys(x: Array, keys: Array, order: Array, start: Any, is_float: bool) -> Any:
    """Returns the least key, the greatest, and the bits that any of them has set."""
    least, most, used = ~np.uint64(0), np.uint64(0), np.uint64(0)
    for at in range(len(x)):
        if is_float:
            size = np.float64(abs(x[at])).view(np.uint64)
            key = NAN_KEY if x[at] != x[at] else SIGN - size if x[at] < 0 else SIGN + size
        else:
            key = np.uint64(np.int64(x[at])) ^ SIGN
        keys[at], order[at] = key, start + at
        least, most, used = min(least, key), max(most, key), used | key
    return least, most, used


@kernel
def _bits_in_use(spread: Any, used: Any) -> tuple[int, int]:
    """Returns the range of bits in which keys can differ, once the least is taken from each."""
    lowest, end = 0, 64
    while end and not spread >> np.uint64(end - 1):
        end -= 1
    while lowest < end and not used >> np.uint64(lowest) & np.uint64(1):
        lowest += 1
    return lowest, end


@kernel
def _count(keys: Array, least: Any, shift: int, counts: Array) -> None:
    counts[:] = 0
    for key in keys:
        counts[(key - least) >> np.uint64(shift) & np.uint64(len(counts) - 1)] += 1


@kernel
def _move(
    keys: Array, order: Array, least: Any, shift: int, places: Array, to_keys: Array, to: Array
) -> None:
    """`places` has where the next key with each digit goes."""
    for at in range(len(keys)):
        digit = (keys[at] - least) >> np.uint64(shift) & np.uint64(len(places) - 1)
        place = np.uint64(places[digit])
        places[digit] += 1
        to_keys[place], to[place] = keys[at], order[at]


@kernel
def _sort_rows(first: int, last: int, x: Array, out: Array, is_float: bool) -> None:
    length = x.shape[1]
    bits = DIGIT_BITS if length >> DIGIT_BITS else 8
    keys, spare_keys = np.empty(length, np.uint64), np.empty(length, np.uint64)
    spare, counts = np.empty(length, np.int64), np.empty(1 << bits, np.int64)
    for row in range(first, last):
        order, spare_order = out[row], spare
        least, most, used = _make_keys(x[row], keys, order, np.int64(0), is_float)
        if length <= SHORT_ROW:
            for at in range(length):
                rank = 0
                for other in range(length):
                    rank += (keys[other] < keys[at]) | ((keys[other] == keys[at]) & (other < at))
                order[rank] = at
            continue
        lowest, end = _bits_in_use(most - least, used)
        for shift in range(lowest, end, bits):
            _count(keys, least, shift, counts)
            _move(keys, order, least, shift, counts.cumsum() - counts, spare_keys, spare_order)
            keys, spare_keys, order, spare_order = spare_keys, keys, spare_order, order
        for at in range(length):
            out[row, at] = order[at]
