"""Turns a Python index, such as `np.s_[::2, None, 3, ...]`, into set_value's lists."""

import operator
from typing import Any

import numpy as np

from gradserve_core.dtypes import Shape
from gradserve_core.errors import InvalidArgumentError, quote


def index_lists(index: object, shape: Shape) -> dict[str, list[int]]:
    items = list(index) if isinstance(index, tuple) else [index]
    taking = sum(item is not None and item is not ... for item in items)
    if taking > len(shape):
        raise _invalid(f"has {taking} entries, but the tensor has {len(shape)} axes")
    if sum(item is ... for item in items) > 1:
        raise _invalid("has more than one ellipsis")

    names = ("axes", "starts", "ends", "steps", "decrease_axes", "none_axes")
    lists: dict[str, list[int]] = {name: [] for name in names}
    axis = 0
    for item in items:
        if item is None:
            lists["none_axes"].append(axis)
        elif item is ...:
            axis += len(shape) - taking
        else:
            if not isinstance(item, slice):
                lists["decrease_axes"].append(axis)
            if not _is_whole(item):
                start, end, step = _bounds(item, axis, shape[axis])
                lists["axes"].append(axis)
                lists["starts"].append(start)
                lists["ends"].append(end)
                lists["steps"].append(step)
            axis += 1
    return lists


def _is_whole(item: object) -> bool:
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
