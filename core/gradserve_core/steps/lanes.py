"""Steps that work along one axis and keep it: the scans, softmax and topk."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

from gradserve_core.checks import check_axis, check_flag, check_integer, one_axis, wrong
from gradserve_core.dtypes import MASK, UINT64, Shape
from gradserve_core.errors import InvalidArgumentError
from gradserve_core.ir import Primitive, Value
from gradserve_core.primitives import reduce, scan, segments
from gradserve_core.primitives.elementwise import convert, equal, in_double, select, widened
from gradserve_core.primitives.gather import gather_last
from gradserve_core.primitives.order import TOP_INDICES
from gradserve_core.primitives.running_max import CUMMAX, LOGCUMSUMEXP
from gradserve_core.primitives.shape import broadcast, moveaxis, reshape
from gradserve_core.steps.operands import (
    check_broadcast,
    check_real,
    in_dtype,
    integers_as_int64,
    order_key,
    promoted,
    summed_dtype,
)


class TopK(NamedTuple):
    """The first field of a step's result has the step's name, and another has NAME.FIELD."""

    values: Value
    indices: Value


def with_an_axis(x: Value) -> Value:
    return reshape(x, x.shape or (1,))


def mirrored(x: Value) -> Value:
    """Real numbers of x's dtype in the opposite order. Mirroring them gives x again."""
    if x.dtype == MASK:
        return ~x
    # The lowest signed integer has no negative, and the unsigned ones wrap round.
    return -x - 1 if x.dtype.kind in "iu" else -x


def _checked_starts(starts: Value, shape: Shape) -> Value:
    if starts.dtype != MASK:
        raise InvalidArgumentError(f"starts must be a mask, not {starts.dtype}", "starts")
    if check_broadcast(starts.shape, shape) != shape:
        detail = f"starts has shape {list(starts.shape)}, which does not broadcast to {list(shape)}"
        raise InvalidArgumentError(detail, "starts")
    return in_dtype(starts, MASK)


def _scanned(
    primitive: Primitive, x: Value, axis: int, exclusive: bool, reverse: bool, starts: Value | None
) -> Value:
    exclusive, reverse = check_flag("exclusive", exclusive), check_flag("reverse", reverse)
    lanes = with_an_axis(integers_as_int64(x))
    if starts:
        segmented = segments.cumsum if primitive is scan.CUMSUM else segments.cumprod
        found = segmented(lanes, _checked_starts(starts, x.shape), axis, exclusive, reverse)
    else:
        found = primitive(lanes, axis=axis, exclusive=exclusive, reverse=reverse)
    return convert(reshape(found, x.shape), summed_dtype(x.dtype))


def cumprod(
    x: Value,
    axis: int | None = None,
    dim: int | None = None,
    exclusive: bool = False,
    reverse: bool = False,
    starts: Value | None = None,
) -> Value:
    """`starts` is a mask that is true where a segment begins. Each segment is scanned alone."""
    return _scanned(scan.CUMPROD, x, one_axis(axis, dim, len(x.shape)), exclusive, reverse, starts)


def cumsum(
    x: Value,
    axis: int | None = None,
    exclusive: bool = False,
    reverse: bool = False,
    starts: Value | None = None,
) -> Value:
    """With no axis it runs over all elements, as in NumPy. `starts` is as for cumprod."""
    if axis is None:
        starts = starts and reshape(broadcast(_checked_starts(starts, x.shape), x.shape), (x.size,))
        x, axis = reshape(x, (x.size,)), 0
    axis = check_axis("axis", axis, len(x.shape))
    return _scanned(scan.CUMSUM, x, axis, exclusive, reverse, starts)


def cummax(x: Value, axis: int) -> Value:
    """A NaN stays to the end of its lane. The gradient goes to the last of equal elements."""
    check_real(x)
    found = CUMMAX(with_an_axis(order_key(x)), axis=check_axis("axis", axis, len(x.shape)))
    found = convert(reshape(found, x.shape), x.dtype)
    # This undoes what order_key did.
    return found + 2**63 if x.dtype == UINT64 else found


def cummin(x: Value, axis: int) -> Value:
    """As cummax."""
    check_real(x)
    return mirrored(cummax(mirrored(x), axis))


def logcumsumexp(x: Value, axis: int) -> Value:
    """log(cumsum(exp(x))), with no overflow. A result of -inf has the gradient 0."""
    check_real(x)
    (x,), axis = promoted(x, floating=True), check_axis("axis", axis, len(x.shape))
    return convert(reshape(LOGCUMSUMEXP(with_an_axis(in_double(x)), axis=axis), x.shape), x.dtype)


def linear_recurrence(
    a: Value, b: Value, axis: int, reverse: bool = False, starts: Value | None = None
) -> Value:
    """h[i] = a[i] * h[i - 1] + b[i]. h starts from 0, and again wherever `starts` is true."""
    shape, (a, b) = check_broadcast(a.shape, b.shape), promoted(a, b, floating=True)
    factors, addends = (with_an_axis(broadcast(widened(each), shape)) for each in (a, b))
    options = check_axis("axis", axis, len(shape)), check_flag("reverse", reverse)
    if starts:
        found = segments.recurrence(factors, addends, _checked_starts(starts, shape), *options)
    else:
        found = scan.linear_recurrence(factors, addends, *options)
    return convert(reshape(found, shape), a.dtype)


def softmax(x: Value, axis: int = -1) -> Value:
    """A lane of only -inf has the value NaN, as it has in SciPy, and the gradient 0."""
    check_real(x)
    (x,), axes = promoted(x, floating=True), (check_axis("axis", axis, len(x.shape)),)
    wide = with_an_axis(widened(x))
    is_empty = equal(reduce.MAX(wide, axes=axes, ties="split"), -math.inf)
    shares = select(is_empty, math.nan, reduce.SOFTMAX(wide, axes=axes))
    return convert(reshape(shares, x.shape), x.dtype)


def topk(x: Value, k: int, axis: int = -1, largest: bool = True, sorted: bool = True) -> TopK:
    """Always sorted. Of equals the first comes first, and NaN counts as the largest."""
    check_real(x)
    check_flag("sorted", sorted)
    axis = check_axis("axis", axis, len(x.shape))
    rows = moveaxis(with_an_axis(x), axis, -1)
    if not 0 <= check_integer("k", k) <= rows.shape[-1]:
        raise wrong("k", f"from 0 to {rows.shape[-1]}, the length of axis {axis}", k)
    indices = TOP_INDICES(order_key(rows), k=k, largest=check_flag("largest", largest))
    found = [moveaxis(each, -1, axis) for each in (gather_last(rows, indices, True), indices)]
    values, indices = [reshape(each, ()) for each in found] if k and not x.shape else found
    return TopK(values, indices)


STEPS: dict[str, Callable[..., Any]] = {
    step.__name__: step
    for step in (cumprod, cumsum, cummax, cummin, logcumsumexp, linear_recurrence, softmax, topk)
}
