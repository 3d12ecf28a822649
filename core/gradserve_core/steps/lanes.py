"""Steps that work along one axis and keep it: the scans, softmax and topk."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

from gradserve_core.checks import check_axis, check_flag, check_integer, one_axis, wrong
from gradserve_core.ir import Primitive, Value
from gradserve_core.primitives import index, reduce, scan
from gradserve_core.primitives.elementwise import convert, equal, select, widened
from gradserve_core.primitives.shape import broadcast, moveaxis, reshape
from gradserve_core.steps.operands import (
    check_broadcast,
    check_real,
    integers_as_int64,
    promoted,
)


class TopK(NamedTuple):
    """The first field of a step's result has the step's name, and another has NAME.FIELD."""

    values: Value
    indices: Value


def _with_an_axis(x: Value) -> Value:
    return reshape(x, x.shape or (1,))


def _scanned(primitive: Primitive, x: Value, axis: int, exclusive: bool, reverse: bool) -> Value:
    flags = check_flag("exclusive", exclusive), check_flag("reverse", reverse)
    lanes = _with_an_axis(integers_as_int64(x))
    return reshape(primitive(lanes, axis=axis, exclusive=flags[0], reverse=flags[1]), x.shape)


def cumprod(
    x: Value,
    axis: int | None = None,
    dim: int | None = None,
    exclusive: bool = False,
    reverse: bool = False,
) -> Value:
    return _scanned(scan.CUMPROD, x, one_axis(axis, dim, len(x.shape)), exclusive, reverse)


def cumsum(
    x: Value, axis: int | None = None, exclusive: bool = False, reverse: bool = False
) -> Value:
    """With no axis it runs over all elements, as in NumPy."""
    x, axis = (reshape(x, (x.size,)), 0) if axis is None else (x, axis)
    return _scanned(scan.CUMSUM, x, check_axis("axis", axis, len(x.shape)), exclusive, reverse)


def linear_recurrence(a: Value, b: Value, axis: int, reverse: bool = False) -> Value:
    shape, (a, b) = check_broadcast(a.shape, b.shape), promoted(a, b, floating=True)
    factors, addends = (_with_an_axis(broadcast(widened(each), shape)) for each in (a, b))
    options = check_axis("axis", axis, len(shape)), check_flag("reverse", reverse)
    return convert(reshape(scan.linear_recurrence(factors, addends, *options), shape), a.dtype)


def softmax(x: Value, axis: int = -1) -> Value:
    """A lane of only -inf has the value NaN, as it has in SciPy, and the gradient 0."""
    check_real(x)
    (x,), axes = promoted(x, floating=True), (check_axis("axis", axis, len(x.shape)),)
    wide = _with_an_axis(widened(x))
    is_empty = equal(reduce.MAX(wide, axes=axes, ties="split"), -math.inf)
    shares = select(is_empty, math.nan, reduce.SOFTMAX(wide, axes=axes))
    return convert(reshape(shares, x.shape), x.dtype)


def topk(x: Value, k: int, axis: int = -1, largest: bool = True, sorted: bool = True) -> TopK:
    """Always sorted. Of equals the first comes first, and NaN counts as the largest."""
    check_real(x)
    check_flag("sorted", sorted)
    axis = check_axis("axis", axis, len(x.shape))
    rows = moveaxis(_with_an_axis(widened(integers_as_int64(x))), axis, -1)
    if not 0 <= check_integer("k", k) <= rows.shape[-1]:
        raise wrong("k", f"from 0 to {rows.shape[-1]}, the length of axis {axis}", k)
    indices = index.TOP_INDICES(rows, k=k, largest=check_flag("largest", largest))
    found = [moveaxis(each, -1, axis) for each in (index.GATHER(rows, indices), indices)]
    values, indices = [reshape(each, ()) for each in found] if k and not x.shape else found
    return TopK(convert(values, x.dtype), indices)


STEPS: dict[str, Callable[..., Any]] = {
    step.__name__: step for step in (cumprod, cumsum, linear_recurrence, softmax, topk)
}
