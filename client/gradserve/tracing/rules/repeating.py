"""NumPy's functions that repeat elements: tile, repeat, resize and sliding windows."""

import math
from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_index, normalize_axis_tuple
from numpy.lib.stride_tricks import sliding_window_view

from gradserve.tracing.rules.copies import copied
from gradserve.tracing.rules.creation import filled
from gradserve.tracing.rules.joining import check_plain, picked, stack
from gradserve.tracing.rules.shapes import along, read_only, reshaped, spread
from gradserve.tracing.steps import lift, rule_for, stand_in
from gradserve.tracing.values import Traced, holds_symbolic
from gradserve_core.errors import TraceError

# Up to this many shifted slices are stacked, which takes one pass over the result.
MOST_SHIFTS = 16


def _repeated(x: Traced, axis: int, count: int, as_a_whole: bool) -> Traced:
    """Repeats each slice along the axis, or `as_a_whole` all of them in turn."""
    cut = axis + (not as_a_whole)
    before, after = x.shape[:cut], x.shape[cut:]
    copies = spread(reshaped(x, (*before, 1, *after)), (*before, count, *after))
    return reshaped(copies, (*x.shape[:axis], x.shape[axis] * count, *x.shape[axis + 1 :]))


@rule_for(np.tile)
def _tile(A: Any, reps: Any) -> Traced:  # noqa: N803
    check_plain("np.tile", "count", reps)
    x, counts = lift(A), tuple(reps) if np.iterable(reps) else (reps,)
    x = reshaped(x, (1,) * (len(counts) - x.ndim) + x.shape)
    for axis, count in enumerate(counts, x.ndim - len(counts)):
        x = x if count == 1 else _repeated(x, axis, count, as_a_whole=True)
    return x.as_array()


@rule_for(np.repeat)
def _repeat(a: Any, repeats: Any, axis: int | None = None) -> Any:
    if holds_symbolic(repeats):
        detail = "np.repeat with traced counts has a shape that depends on traced data"
        raise TraceError(f"{detail}; pass plain counts, or index with each element's group")
    x = lift(a)
    x = reshaped(x, (x.size,)) if axis is None or not x.ndim else x
    axis = normalize_axis_index(axis or 0, x.ndim)
    if np.size(repeats) == 1:
        return copied(_repeated(x, axis, len(np.repeat(False, repeats)), as_a_whole=False), "C")
    return picked(x, np.repeat(np.arange(x.shape[axis]), repeats), axis)


@rule_for(np.resize)
def resize(a: Any, new_shape: Any) -> Traced:
    x, shape = lift(a), np.broadcast_shapes(new_shape)
    if not (x.size and (size := math.prod(shape))):
        return filled(shape, 0, x.dtype)
    copies = _repeated(reshaped(x, (x.size,)), 0, -(-size // x.size), as_a_whole=True)
    return copied(reshaped(copies[:size], shape), "C")


def _windows(x: Traced, axis: int, width: int) -> Any:
    """The windows run along the axis, and their elements along a new last one."""
    length = x.shape[axis]
    rows, columns = sorted((width, length - width + 1))
    if 0 < rows <= MOST_SHIFTS:
        table: Any = stack([x[along(axis, slice(n, n + columns))] for n in range(rows)], axis)
    else:
        # When copies of x are cut into rows one longer than x, each row starts one place later.
        copies = _repeated(x, axis, rows + 1, as_a_whole=True)
        shape = (*x.shape[:axis], rows, length + 1, *x.shape[axis + 1 :])
        skewed = reshaped(copies[along(axis, slice(rows * (length + 1)))], shape)
        table = skewed[along(axis + 1, slice(columns))]
    return np.moveaxis(table, axis + (rows != width), -1)


@rule_for(sliding_window_view)
def _sliding_window_view(
    x: Any, window_shape: Any, axis: Any = None, *, subok: bool = False, writeable: bool = False
) -> Traced:
    if writeable:
        detail = "sliding_window_view cannot be traced with writeable=True"
        raise TraceError(f"{detail}; write into the array itself")
    x = lift(x)
    widths = sliding_window_view(stand_in(x), window_shape, axis).shape[x.ndim :]
    axes = range(x.ndim) if axis is None else normalize_axis_tuple(axis, x.ndim, None, True)

    def read(x: Traced) -> Traced:
        for each, width in zip(axes, widths, strict=True):
            x = _windows(x, each, width)
        return copied(x)

    return read_only(x, read, "sliding_window_view")
