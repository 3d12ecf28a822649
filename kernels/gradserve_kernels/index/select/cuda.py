"""Launches the selection's kernels."""

from gradserve_kernels.index.select import FEW, plan
from gradserve_kernels.runtime.cuda.grid import FLAT_THREADS
from gradserve_kernels.runtime.cuda.launch import int64_struct
from gradserve_kernels.runtime.cuda.runtime import clear, pace, scratch
from gradserve_kernels.runtime.cuda.slices import start_threads
from gradserve_kernels.runtime.job import Array
from gradserve_kernels.runtime.lanes import ceil_div


def run(largest: bool, x: Array, out: Array) -> None:
    (_in_rounds if out.shape[1] <= FEW else _by_radix)(largest, x, out)


def _in_rounds(largest: bool, x: Array, out: Array) -> None:
    (rows, length), k = x.shape, out.shape[1]
    kernel, wanted = plan.keeping(k, x.dtype), int64_struct(length, k, largest)
    # The first round's candidates are all positions, for which a null pointer stands.
    candidates, count = 0, length
    for parts in plan.rounds(length, k):
        kept = scratch(8 * rows * parts * k) if parts > 1 else out
        work = plan.share(k) * (4 + k)
        start_threads(kernel, rows * parts, work, x, wanted, candidates, count, parts, kept)
        candidates, count = kept, parts * k


def _by_radix(largest: bool, x: Array, out: Array) -> None:
    (rows, length), k = x.shape, out.shape[1]
    count_digits, choose_digit, collect = plan.radix_kernels(x.dtype)
    wanted, searches = int64_struct(length, k, largest), clear(scratch(rows * plan.SEARCH_BYTES))
    blocks, work = rows * ceil_div(length, plan.TILE), 8 * plan.TILE // FLAT_THREADS
    position_bytes = ceil_div((length - 1).bit_length(), 8)
    # The digits of the key are numbered from 8 up, and those of the position from 0 up.
    for digit in [*range(8 + x.itemsize - 1, 7, -1), *range(position_bytes - 1, -1, -1)]:
        pace(x.size)
        start_threads(count_digits, blocks * FLAT_THREADS, work, x, wanted, searches, digit)
        start_threads(choose_digit, rows, 4096, wanted, searches, digit)
    start_threads(collect, x.size, 8, x, wanted, searches, out)
