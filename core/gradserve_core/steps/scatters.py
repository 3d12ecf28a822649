"""Steps that write or combine values at arrays of indices, which may repeat."""

import math
from collections.abc import Callable, Sequence

import numpy as np

from gradserve_core.checks import check_axis, check_choice, check_integer, wrong
from gradserve_core.dtypes import MASK, kind_of
from gradserve_core.errors import InvalidArgumentError
from gradserve_core.ir import Value, constant
from gradserve_core.primitives import index, segments
from gradserve_core.primitives.elementwise import (
    convert,
    equal,
    less,
    maximum,
    not_equal,
    select,
    widened,
)
from gradserve_core.primitives.gather import GATHER, SCATTER_ADD, SCATTER_MAX, gather_last
from gradserve_core.primitives.index import INDEX, window_along
from gradserve_core.primitives.order import SEARCH, TOP_INDICES
from gradserve_core.primitives.scan import arange
from gradserve_core.primitives.shape import broadcast, reshape
from gradserve_core.steps.gathers import along, checked, locate
from gradserve_core.steps.lanes import mirrored
from gradserve_core.steps.operands import (
    check_broadcast,
    check_real,
    in_dtype,
    integers_as_int64,
    order_key,
    promoted,
    summed_dtype,
)

# The functions up to COMBINE take a table of shape (outer, 1, rows, inner), values of its dtype and
# of shape (outer, 1, k, inner), and the values' rows, of shape (1, k). None of these is empty.


def _column(vector: Value) -> Value:
    return reshape(vector, (1, 1, vector.size, 1))


def _leading(x: Value, rows: int) -> Value:
    return index.take(x, window_along(x.shape, 2, range(rows)))


def _set(table: Value, values: Value, rows: Value, counts: Value | None = None) -> Value:
    """A row gets the last of its values, or of those for which the mask `counts` is true."""
    length, k = table.shape[2], rows.size
    if k == 1 and not counts:
        return select(equal(_column(arange(length)), _column(rows)), values, table)
    places = _column(arange(k))
    last = SCATTER_MAX(select(counts, places, -1) if counts else places, rows, rows=length)
    wins = reshape(equal(GATHER(last, rows, is_unique=False), places), rows.shape)
    # The values that lose go to one more row, which is then cut off.
    placed = SCATTER_ADD(values, select(wins, rows, length), rows=length + 1, is_unique=True)
    return select(less(last, 0), table, _leading(placed, length))


def _add(table: Value, values: Value, rows: Value) -> Value:
    table, values = (widened(integers_as_int64(each)) for each in (table, values))
    return table + SCATTER_ADD(values, rows, rows=table.shape[2], is_unique=rows.size == 1)


def _multiply(table: Value, values: Value, rows: Value) -> Value:
    table, values = (widened(integers_as_int64(each)) for each in (table, values))
    order = TOP_INDICES(rows, k=rows.size, largest=False)
    rows, values = gather_last(rows, order), GATHER(values, order, is_unique=True)
    starts = _column(not_equal(rows, index.shift(rows, 1, False)))
    products = segments.cumprod(values, starts, 2, False, False)
    return table * _set(constant(table.shape, table.dtype, 1), products, rows)


def _maximum(table: Value, values: Value, rows: Value) -> Value:
    """Each element makes its own choice, so the table becomes one long column."""
    check_real(table)
    outer, _, length, inner = table.shape
    slabs = reshape(arange(outer), (outer, 1, 1, 1))
    cells = reshape((slabs * length + _column(rows)) * inner + arange(inner), (1, values.size))
    keys = order_key(_column(values))
    best = GATHER(SCATTER_MAX(keys, cells, rows=table.size), cells, is_unique=False)
    chosen = _set(_column(table), _column(values), cells, equal(keys, best) | not_equal(keys, keys))
    chosen = reshape(chosen, table.shape)
    return table | chosen if table.dtype == MASK else maximum(table, chosen)


def _minimum(table: Value, values: Value, rows: Value) -> Value:
    return mirrored(_maximum(mirrored(table), mirrored(values), rows))


COMBINE = {"add": _add, "multiply": _multiply, "maximum": _maximum, "minimum": _minimum}


def scatter(
    x: Value, indices: Sequence[Value], value: Value, axes: Sequence[int], combine: str = "set"
) -> Value:
    """x with `value` at the elements that the step gather would read, in x's dtype.

    With "set", the last value for an element wins. With "add", "multiply", "maximum" or "minimum",
    all of them are combined with it.
    """
    places, dtype = locate(x.shape, indices, axes), x.dtype
    is_set = check_choice("combine", combine, ("set", *COMBINE)) == "set"
    if check_broadcast(value.shape, places.shape) != places.shape:
        detail = f"value's shape {list(value.shape)} does not broadcast to {list(places.shape)}"
        raise InvalidArgumentError(detail, "value")
    own, given = ("bifc".index(kind_of(each.dtype)) for each in (x, value))
    if given > own and (value.dtype.kind == "c" or not is_set):
        raise InvalidArgumentError(
            f"value is {value.dtype}, which x's {dtype} cannot hold", "value"
        )
    if not (x.size and places.rows.size):
        return x
    if is_set:
        # A number of another kind is converted as the program runs, like an array.
        value = in_dtype(in_dtype(value, value.dtype) if given > own else value, dtype)
    else:
        x, value = promoted(x, value)
    values = reshape(broadcast(value, places.shape), places.picked)
    found = (_set if is_set else COMBINE[combine])(reshape(x, places.table), values, places.rows)
    return in_dtype(reshape(found, x.shape), dtype)


def bincount(x: Value, length: int, weights: Value | None = None) -> Value:
    """Counts the labels from 0 to length - 1 in the vector x, or sums their weights in float64."""
    if not 0 <= check_integer("length", length) < 2**62:
        raise wrong("length", "0 or more", length)
    if len(x.shape) != 1 or (weights and weights.shape != x.shape):
        raise InvalidArgumentError("x must have one axis, and any weights the same shape", "x")
    if x.size and not length:
        raise wrong("length", "more than the greatest label", length)
    if weights:
        check_real(weights)
    fault = f"label {{}} is out of range for {length} bins; it must be from 0 to {length - 1}"
    rows = reshape(checked("x", x, length, False, fault), (1, x.size))
    values = convert(weights, np.dtype("f8")) if weights else constant(x.shape, INDEX, 1)
    return reshape(SCATTER_ADD(_column(values), rows, rows=length, is_unique=False), (length,))


def reduceat(x: Value, indices: Value, axis: int = 0, combine: str = "add") -> Value:
    """Reduces x from each index up to the next, or to the end. The indices must not decrease.

    An index that equals the next one gives the element there, as in NumPy.
    """
    axis, combine = (
        check_axis("axis", axis, len(x.shape)),
        check_choice("combine", combine, [*COMBINE]),
    )
    if len(indices.shape) != 1 or not x.shape:
        raise InvalidArgumentError("indices must have one axis, and x one or more", "indices")
    x = convert(x, summed_dtype(x.dtype)) if combine in ("add", "multiply") else x
    count, length = indices.size, x.shape[axis]
    starts = reshape(along(indices, x.shape, axis, False), (1, count))
    if count and not length:
        raise InvalidArgumentError(f"axis {axis} has no element for an index to name", "indices")
    shape = (*x.shape[:axis], count, *x.shape[axis + 1 :])
    if not math.prod(shape):
        return constant(shape, x.dtype, 0)
    before = index.shift(starts, 1, False)
    fault = "the indices must not decrease, but one differs from the one before it by {}"
    starts = before + checked("indices", starts - before, length, False, fault)
    values = reshape(x, (math.prod(x.shape[:axis]), 1, length, math.prod(x.shape[axis + 1 :])))
    if combine == "add":
        return in_dtype(reshape(_segment_sums(values, starts), shape), x.dtype)
    # A segment begins as its first element, and then takes in the others. The elements that are in
    # no segment, and the first ones themselves, go to one more row, which is cut off.
    places = reshape(arange(length), (1, length))
    upto, below = (SEARCH(starts, places, is_right=flag) for flag in (True, False))
    rows = select(equal(upto, below) & less(0, upto), upto - 1, count)
    table = GATHER(
        values, index.concatenate([starts, constant((1, 1), INDEX, 0)], 1), is_unique=False
    )
    return in_dtype(reshape(_leading(COMBINE[combine](table, values, rows), count), shape), x.dtype)


def _segment_sums(values: Value, starts: Value) -> Value:
    """The elements' labels stay in order here, so they need not be sorted."""
    values, count, length = widened(integers_as_int64(values)), starts.size, values.shape[2]
    # The elements before the first segment have the label 0, whose sum is cut off.
    labels = SEARCH(starts, reshape(arange(length), (1, length)), is_right=True)
    sums = SCATTER_ADD(values, labels, rows=count + 1, is_unique=False)
    sums = index.take(sums, window_along(sums.shape, 2, range(1, count + 1)))
    following = index.take(starts, (range(1), range(1, count)))
    is_empty = equal(starts, index.concatenate([following, constant((1, 1), INDEX, length)], 1))
    return select(_column(is_empty), GATHER(values, starts, is_unique=False), sums)


STEPS: dict[str, Callable[..., Value]] = {
    step.__name__: step for step in (scatter, bincount, reduceat)
}
