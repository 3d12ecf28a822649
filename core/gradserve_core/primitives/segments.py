"""Scans that start afresh wherever a mask is true. Each is a linear recurrence.

The recurrence's factor is 0 at a segment's first element. That zero wins even over a NaN or an
infinity, so none leaves its segment, in the result or in any derivative. The functions take
floats, complex numbers or int64, and a mask that broadcasts to their shape.
"""

from gradserve_core.dtypes import MASK, Shape
from gradserve_core.ir import Value, constant
from gradserve_core.primitives.elementwise import convert, in_double, select
from gradserve_core.primitives.index import shift, update, window_along
from gradserve_core.primitives.scan import linear_recurrence
from gradserve_core.primitives.shape import broadcast, padded, reshape


def recurrence(a: Value, b: Value, starts: Value, axis: int, reverse: bool) -> Value:
    return _restarted(a, b, _firsts(starts, a.shape, axis, reverse), axis, reverse)


def cumsum(x: Value, starts: Value, axis: int, exclusive: bool, reverse: bool) -> Value:
    firsts = _firsts(starts, x.shape, axis, reverse)
    # float32 is summed in float64 as it is, and its factors of 0 and 1 need no more range.
    wide = x if x.dtype == "float32" else _wide(x)
    factors = select(firsts, 0, constant(x.shape, wide.dtype, 1))
    found = convert(linear_recurrence(factors, wide, axis, reverse), x.dtype)
    return select(firsts, 0, shift(found, axis, reverse)) if exclusive else found


def cumprod(x: Value, starts: Value, axis: int, exclusive: bool, reverse: bool) -> Value:
    firsts, wide = _firsts(starts, x.shape, axis, reverse), _wide(x)
    found = convert(_restarted(wide, select(firsts, wide, 0), firsts, axis, reverse), x.dtype)
    return select(firsts, 1, shift(found, axis, reverse)) if exclusive else found


def _wide(x: Value) -> Value:
    return x if x.dtype.kind == "i" else in_double(x)


def _restarted(a: Value, b: Value, firsts: Value, axis: int, reverse: bool) -> Value:
    return convert(linear_recurrence(select(firsts, 0, _wide(a)), _wide(b), axis, reverse), b.dtype)


def _firsts(starts: Value, shape: Shape, axis: int, reverse: bool) -> Value:
    """Marks the element of each segment that the scan meets first, which in reverse is its last."""
    own = padded(starts.shape, len(shape))
    starts = broadcast(reshape(starts, own), (*own[:axis], shape[axis], *own[axis + 1 :]))
    if not shape[axis]:
        return starts
    edge = window_along(starts.shape, axis, shape[axis] - 1 if reverse else 0)
    marks = shift(starts, axis, True) if reverse else starts
    return update(marks, [constant((), MASK, True)], [edge], False)
