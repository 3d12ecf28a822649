"""Merge-sorts a long row in pieces, since a single call to sort it could not be stopped."""

from collections.abc import Callable, Sequence
from typing import Any

from gradserve_kernels.runtime.job import Array

ForEach = Callable[[Callable[[int], None], Sequence[int]], object]


def sort_in_pieces(xp: Any, row: Array, out: Array, piece: int, for_each: ForEach) -> None:
    """Writes the order that sorts `row` to `out`.

    `xp` is NumPy or CuPy. `for_each` calls a function with the start of each piece.
    """
    starts = range(0, len(row), piece)
    # `runs` has the values and their original positions, in sorted stretches (a merge sort's runs).
    # `merged` has room for the next pass, whose runs are twice as long.
    runs, merged = (xp.empty_like(row), out), (xp.empty_like(row), xp.empty_like(out))

    def sort(start: int) -> None:
        part = slice(start, start + piece)
        order = xp.argsort(row[part], kind="stable")
        runs[0][part], runs[1][part] = row[part][order], order + start

    def merge(start: int) -> None:
        """An element's new place is its place in its own run, plus its rank in the other run."""
        part, pair = slice(start, start + piece), start - start % (2 * length)
        is_first = start < pair + length
        own, other = (pair, pair + length) if is_first else (pair + length, pair)
        values = runs[0][part]
        places = xp.arange(len(values)) + (pair + start - own)
        if other < len(row):
            # Of equal values, those of the first run stay in front.
            side = "left" if is_first else "right"
            places += xp.searchsorted(runs[0][other : other + length], values, side)
        merged[0][places], merged[1][places] = values, runs[1][part]

    def copy_back(start: int) -> None:
        out[start : start + piece] = runs[1][start : start + piece]

    for_each(sort, starts)
    length = piece
    while length < len(row):
        for_each(merge, starts)
        runs, merged, length = merged, runs, 2 * length
    if runs[1] is not out:
        for_each(copy_back, starts)
