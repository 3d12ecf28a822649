"""Converts a Python index to the lists that stand for it in a request, and checks such lists."""

import operator
from collections import Counter
from typing import Any

import numpy as np

from gradserve_core.checks import check_axes, check_integers, wrong
from gradserve_core.dtypes import Shape
from gradserve_core.errors import InvalidArgumentError, quote


def index_lists(index: object, shape: Shape) -> dict[str, list[int]]:
    """Returns the lists that stand for `index` in a request, for a tensor of `shape`."""
    items = list(index) if isinstance(index, tuple) else [index]
    indexed_axes = sum(item is not None and item is not ... for item in items)
    if indexed_axes > len(shape):
        raise _invalid(f"has {indexed_axes} entries, but the tensor has {len(shape)} axes")
    if sum(item is ... for item in items) > 1:
        raise _invalid("has more than one ellipsis")

    names = ("axes", "starts", "ends", "steps", "decrease_axes", "none_axes")
    lists: dict[str, list[int]] = {name: [] for name in names}
    axis = 0
    for item in items:
        if item is None:
            lists["none_axes"].append(axis)
        elif item is ...:
            axis += len(shape) - indexed_axes
        else:
            if not isinstance(item, slice):
                lists["decrease_axes"].append(axis)
            if not _is_full_slice(item):
                start, end, step = _bounds(item, axis, shape[axis])
                lists["axes"].append(axis)
                lists["starts"].append(start)
                lists["ends"].append(end)
                lists["steps"].append(step)
            axis += 1
    return lists


def check_window(
    shape: Shape, axes: object, starts: object, ends: object, steps: object
) -> tuple[range, ...]:
    """Returns the window that the slices select, as a range of positions for each axis."""
    sliced = check_axes("axes", axes, len(shape))
    steps = [1] * len(sliced) if steps in (None, []) else steps
    bounds = []
    for field, value in {"starts": starts, "ends": ends, "steps": steps}.items():
        bounds.append(check_integers(field, value))
        if len(bounds[-1]) != len(sliced):
            raise wrong(field, f"a list as long as axes, which has {len(sliced)}", value)
    if 0 in bounds[-1]:
        raise wrong("steps", "free of zeros", steps)
    window = [range(size) for size in shape or (1,)]
    for axis, start, end, step in zip(sliced, *bounds, strict=True):
        taken = window[axis][start:end:step]
        # Slices of under two elements are normalised, since their step or start may be huge.
        window[axis] = (
            taken if len(taken) > 1 else range(taken[0], taken[0] + 1) if taken else range(0)
        )
    return tuple(window)


def view_axes(
    window: tuple[range, ...], rank: int, decrease_axes: object, none_axes: object
) -> list[int | None]:
    """Returns the axis of x behind each axis of `x[index]`, or None for an inserted one."""
    dropped = check_axes("decrease_axes", decrease_axes, rank)
    for axis in dropped:
        if len(window[axis]) != 1:
            detail = (
                f"decrease_axes has {axis}, whose slice takes {len(window[axis])} elements, not 1"
            )
            raise InvalidArgumentError(detail, "decrease_axes")
    inserted = Counter(check_integers("none_axes", none_axes))
    if any(not 0 <= axis <= rank for axis in inserted):
        raise wrong("none_axes", f"from 0 to {rank}", none_axes)
    view: list[int | None] = []
    for axis in range(rank + 1):
        view += [None] * inserted[axis]
        if axis < rank and axis not in dropped:
            view.append(axis)
    return view


def _is_full_slice(item: object) -> bool:
    return isinstance(item, slice) and item.start is item.stop is item.step is None


def _bounds(item: Any, axis: int, size: int) -> tuple[int, int, int]:
    if isinstance(item, slice):
        try:
            taken = range(size)[item]
        except (TypeError, ValueError) as error:
            raise _invalid(f"has {quote(item)}: {error}") from error
        if len(taken) < 2:
            return (taken[0], taken[0] + 1, 1) if taken else (0, 0, 1)
        # A negative end would count from the back; this one is before the first element.
        return taken.start, taken.stop if taken.stop >= 0 else -size - 1, taken.step
    is_flag = isinstance(item, bool) or "bool" in str(getattr(item, "dtype", ""))
    if is_flag or isinstance(item, list | tuple | range) or np.ndim(item):
        raise _invalid(
            "has an index array or a mask; only integers, slices, None and ... are supported"
        )
    try:
        place = operator.index(item)
    except TypeError as error:
        raise _invalid(f"has {quote(item)}; use integers, slices, None and ...") from error
    if not -size <= place < size:
        raise _invalid(f"has {place} for axis {axis}, which has {size} elements")
    return place % size, place % size + 1, 1


def _invalid(fault: str) -> InvalidArgumentError:
    return InvalidArgumentError(f"index {fault}", "index")
