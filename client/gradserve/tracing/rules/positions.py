"""NumPy's functions that compute with positions, in terms of sorting, searching and look-ups."""

import math
from typing import Any

import numpy as np

from gradserve.tracing.advanced_index import as_indices
from gradserve.tracing.rules.gathers import in_mode, take_along_axis
from gradserve.tracing.steps import lift, rule_for
from gradserve_core.dtypes import Shape


def _checked(positions: Any, length: int, mode: Any = "raise") -> Any:
    """A look-up makes the server check them. Negative ones are moved past the end, to fail too."""
    given: Any = lift(in_mode(positions, length, mode)).astype(np.intp)
    if mode != "raise":
        return given
    return np.take(lift(np.arange(length)), np.where(given < 0, length, given))


def _fastest_first(shape: Shape, order: Any) -> range:
    if order not in ("C", "F"):
        raise ValueError("only 'C' or 'F' order is permitted")
    return range(len(shape))[:: -1 if order == "C" else 1]


@rule_for(np.unravel_index)
def _unravel_index(indices: Any, shape: Any, order: Any = "C") -> tuple[Any, ...]:
    sizes, rest = tuple(np.atleast_1d(shape).tolist()), lift(as_indices(indices)).astype(np.intp)
    if not (sizes and math.prod(sizes)):
        raise ValueError(f"np.unravel_index needs a shape with axes and elements, not {sizes}")
    found, (*others, slowest) = {}, _fastest_first(sizes, order)
    for axis in others:
        rest, found[axis] = rest // sizes[axis], rest % sizes[axis]
    found[slowest] = _checked(rest, sizes[slowest])
    return tuple(found[axis] for axis in range(len(sizes)))


@rule_for(np.ravel_multi_index)
def _ravel_multi_index(multi_index: Any, dims: Any, mode: Any = "raise", order: Any = "C") -> Any:
    sizes, total = tuple(np.atleast_1d(dims).tolist()), 0
    if len(multi_index) != len(sizes):
        raise ValueError(f"parameter multi_index must be a sequence of length {len(sizes)}")
    modes = [mode] * len(sizes) if isinstance(mode, str) else mode
    for axis in _fastest_first(sizes, order)[::-1]:
        total = total * sizes[axis] + _checked(multi_index[axis], sizes[axis], modes[axis])
    return total


@rule_for(np.isin)
def _isin(
    element: Any,
    test_elements: Any,
    assume_unique: bool = False,
    invert: bool = False,
    *,
    kind: Any = None,
) -> Any:
    """`assume_unique` and `kind` only choose among NumPy's algorithms."""
    x = lift(element)
    table: Any = np.sort(lift(test_elements), None)
    found: Any = np.broadcast_to(lift(False), x.shape).copy()
    if table.size:
        found = np.take(table, np.searchsorted(table, x), mode="clip") == x
    return ~found if invert else found


@rule_for(np.lexsort)
def _lexsort(keys: Any, axis: Any = -1) -> Any:
    """Each stable sort keeps the order that the less important keys gave to its equals."""
    first, *others = map(lift, keys)
    if any(each.shape != first.shape for each in others):
        raise ValueError("all keys need to be the same shape")
    order: Any = np.argsort(first, axis)
    for key in others:
        order = take_along_axis(order, np.argsort(take_along_axis(key, order, axis), axis), axis)
    return order
