"""The running maximum, and the running logsumexp that is scaled by it."""

import math
from collections.abc import Sequence

import numpy as np

from gradserve_core.ir import Example, Primitive, Value, constant
from gradserve_core.primitives import elementwise
from gradserve_core.primitives.elementwise import equal, exp, keep, not_equal, select
from gradserve_core.primitives.gather import gather_last
from gradserve_core.primitives.index import take, update, window_along
from gradserve_core.primitives.rules import batch_lanes, floats, like_first
from gradserve_core.primitives.scan import arange, linear_recurrence
from gradserve_core.primitives.shape import moveaxis


def _cummax_jvp(tangents: Sequence[Value], out: Value, x: Value, axis: int) -> Value:
    """Each result has the tangent of the latest element that set or equalled the record."""
    is_record = moveaxis(equal(x, out) | not_equal(x, x), axis, -1)
    latest = CUMMAX(select(is_record, arange(x.shape[axis]), 0), axis=len(x.shape) - 1)
    return moveaxis(gather_last(moveaxis(tangents[0], axis, -1), latest), -1, axis)


def _share(x: Value, top: Value) -> Value:
    """exp(x - top) for an x that is at most top. It is 0 for -inf, and 1 for inf."""
    is_infinite = equal(elementwise.absolute(x), math.inf)
    return select(equal(x, -math.inf), 0, exp(select(is_infinite, 0, x - top)))


def _maxima(x: Value, axis: int) -> tuple[Value, Value]:
    """The maximum up to each element, and the one before it. They cancel, so they are constants."""
    top, places = CUMMAX(elementwise.STOP_GRADIENT(x), axis=axis), range(x.shape[axis])
    moved = take(top, window_along(x.shape, axis, places[:-1]))
    nothing = constant(x.shape, x.dtype, -math.inf)
    return top, update(nothing, [moved], [window_along(x.shape, axis, places[1:])], False)


def _logcumsumexp(x: Value, axis: int) -> Value:
    """The sum leaves out the maximum's own share of 1, beside which small shares would be lost."""
    top, before = _maxima(x, axis)
    shares = _share(elementwise.minimum(x, before), top)
    return top + elementwise.log1p(linear_recurrence(_share(before, top), shares, axis, False))


def _logcumsumexp_jvp(tangents: Sequence[Value], out: Value, x: Value, axis: int) -> Value:
    """A running weighted mean. The weights do not come from `out`, whose rounding may be huge."""
    top, before = _maxima(x, axis)
    decay, shares = _share(before, top), _share(x, top)
    weighted = keep(shares * tangents[0], not_equal(x, -math.inf))
    sums, weights = (linear_recurrence(decay, each, axis, False) for each in (weighted, shares))
    return sums / select(equal(top, -math.inf), 1, weights)


# It takes int64, float32 or float64.
CUMMAX: Primitive = Primitive(
    name="cummax",
    type_rule=like_first,
    jvp=_cummax_jvp,
    batch=batch_lanes("cummax"),
    examples=[Example([np.array([[0.5, -1, 2, 1.5], [-3, -2, -2.5, 0]])], {"axis": 1})],
)
LOGCUMSUMEXP = Primitive(
    name="logcumsumexp",
    type_rule=like_first,
    jvp=_logcumsumexp_jvp,
    definition=_logcumsumexp,
    batch=batch_lanes("logcumsumexp"),
    examples=[Example([floats(4, 2)], {"axis": 0})],
)
