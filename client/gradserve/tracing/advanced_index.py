"""Works out what an index with arrays in it means, by NumPy's rules for advanced indexing."""

import math
from collections.abc import Sequence
from types import EllipsisType, NoneType
from typing import Any, NamedTuple

import numpy as np

from gradserve.tracing.steps import lift
from gradserve.tracing.values import Symbolic, Traced
from gradserve_core.dtypes import MASK, Shape
from gradserve_core.errors import TraceError
from gradserve_core.steps.gathers import out_of_range

BASIC = frozenset([int, slice, NoneType, EllipsisType])


def is_advanced(item: Any) -> bool:
    """Whether an entry of an index is more than a plain integer, a slice, None or an ellipsis."""
    if type(item) in BASIC:
        return False
    if isinstance(item, Symbolic | bool | list | tuple | range):
        return True
    return bool(np.ndim(item)) or "bool" in str(getattr(item, "dtype", ""))


def as_indices(item: Any) -> Any:
    """A plain or traced array of integers or flags. An empty list counts as integers."""
    found: Any = lift(item) if isinstance(item, Symbolic) else np.asarray(item)
    if not found.size and isinstance(item, list | tuple | range):
        return found.astype(np.intp)
    if found.dtype.kind not in "biu":
        raise IndexError(f"an array of indices must have integers or flags, not {found.dtype}")
    return found


def checked(indices: Any, axis: int, length: int) -> Traced:
    """Plain indices are checked here, and traced ones on the server."""
    is_plain = isinstance(indices, np.ndarray) and indices.size
    if is_plain and not -length <= int(indices.min()) <= int(indices.max()) < length:
        first = next(each for each in map(int, indices.flat) if not -length <= each < length)
        raise IndexError(out_of_range(first, axis, length))
    if not length and indices.size:
        raise IndexError(f"axis {axis} has no element for an index to name")
    return lift(indices)


def entries_of(index: Any, rank: int) -> list[Any]:
    """The index's entries, with arrays as arrays, and an ellipsis followed by its full slices.

    The ellipsis stays, since it separates the arrays around it even if it stands for no axis.
    """
    given = index if isinstance(index, tuple) else (index,)
    items = [as_indices(each) if is_advanced(each) else each for each in given]
    places = [place for place, each in enumerate(items) if each is ...]
    if len(places) > 1:
        raise IndexError("index has more than one ellipsis")
    if (used := sum(map(axes_used, items))) > rank:
        raise IndexError(f"index has {used} entries, but the tensor has {rank} axes")
    after = places[0] + 1 if places else len(items)
    return [*items[:after], *[slice(None)] * (rank - used), *items[after:]]


def is_mask(entry: Any) -> bool:
    return isinstance(entry, np.ndarray | Traced) and entry.dtype == MASK


def axes_used(entry: Any) -> int:
    return int(entry.ndim if is_mask(entry) else entry is not None and entry is not ...)


def check_mask(mask: Any, shape: Shape, axis: int) -> None:
    if mask.shape != (own := shape[axis : axis + mask.ndim]):
        raise IndexError(f"a mask of shape {mask.shape} does not match {own}, from axis {axis} on")


def range_of(entry: slice, length: int) -> range:
    if any(isinstance(each, Symbolic) for each in (entry.start, entry.stop, entry.step)):
        detail = "a slice cannot have a traced bound, since its length must be known"
        raise TraceError(f"{detail}; for x[i : i + n], write x[i + np.arange(n)]")
    return range(length)[entry]


class AdvancedIndex(NamedTuple):
    """An index as a slice for each axis, and the arrays for the step `gather`.

    x is first given the shape `source`, which has a further axis for each lone True or False. The
    step's result then has the shape `gathered`, where the arrays' `common` shape starts at axes[0].
    NumPy's result has `shape`, and if `is_in_front`, it has the common axes first.
    """

    source: Shape
    slices: tuple[slice, ...]
    axes: list[int]
    indices: list[Traced]
    common: Shape
    gathered: Shape
    is_in_front: bool
    shape: Shape
    # Whether it is `x[np.arange(len(x)), columns]`, which picks one element of each row.
    is_by_row: bool

    @property
    def common_axes(self) -> range:
        return range(self.axes[0], self.axes[0] + len(self.common))

    @property
    def picks_few(self) -> bool:
        """Whether the arrays pick fewer elements than there are on their axes."""
        return math.prod(self.common) < math.prod(self.source[axis] for axis in self.axes)


def parse(entries: Sequence[Any], shape: Shape) -> AdvancedIndex:
    """The entries are those of `entries_of`, and have no traced mask."""
    source, slices, arrays = list(shape), list[slice](), dict[int, Any]()
    # The lengths of the result's other axes, and for each array or integer, its place in the index
    # and how many of those axes come before it.
    others, places = list[int](), dict[int, int]()
    for place, entry in enumerate(entries):
        axis = len(slices)
        if entry is None:
            others.append(1)
        elif isinstance(entry, slice):
            others.append(len(range_of(entry, source[axis])))
            slices.append(entry)
        elif entry is not ...:
            places[place] = len(others)
            if is_mask(entry) and not entry.ndim:
                source.insert(axis, 1)
                entry = entry.reshape(1)
            if is_mask(entry):
                check_mask(entry, tuple(source), axis)
            for each in entry.nonzero() if is_mask(entry) else [as_indices(entry)]:
                arrays[len(slices)] = each
                slices.append(slice(None))
    try:
        common = np.broadcast_shapes(*(each.shape for each in arrays.values()))
    except ValueError:
        shapes = " and ".join(str(each.shape) for each in arrays.values())
        raise IndexError(f"arrays of indices of shapes {shapes} do not broadcast") from None
    is_in_front = max(places) - min(places) >= len(places)
    before, first = 0 if is_in_front else min(places.values()), min(arrays)
    sliced = [len(range(source[n])[each]) for n, each in enumerate(slices) if n not in arrays]
    # NumPy looks at no index if there is nothing to pick.
    given = [each if math.prod(common) else np.zeros(common, int) for each in arrays.values()]
    return AdvancedIndex(
        tuple(source),
        tuple(slices),
        list(arrays),
        [checked(each, axis, source[axis]) for axis, each in zip(arrays, given, strict=True)],
        common,
        (*sliced[:first], *common, *sliced[first:]),
        is_in_front,
        (*others[:before], *common, *others[before:]),
        len(source) == len(arrays) == 2 and _is_by_row(source[0], *given),
    )


def _is_by_row(count: int, rows: Any, columns: Any) -> bool:
    is_plain = isinstance(rows, np.ndarray) and rows.shape == columns.shape == (count,)
    return is_plain and count > 0 and bool((np.asarray(rows) == np.arange(count)).all())
