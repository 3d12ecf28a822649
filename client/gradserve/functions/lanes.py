"""Scans, topk and set_value."""

from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_index

from gradserve.tracing.rules import indexing, scans
from gradserve.tracing.steps import lift, operands, step
from gradserve.tracing.values import Symbolic, Traced
from gradserve_core.dtypes import MASK, Shape, promote
from gradserve_core.primitives import formulas
from gradserve_core.steps.operands import summed_dtype


def cumprod(
    x: Any, axis: int | None, *, exclusive: bool = False, reverse: bool = False, starts: Any = None
) -> Any:
    """`exclusive` leaves each element out of its own product; `reverse` starts from the far end.

    `starts` is a mask that is true where a segment begins, and each segment is scanned alone. The
    segments are the same in reverse.
    """
    return _scan("cumprod", 1, x, axis, exclusive, reverse, starts)


def cumsum(
    x: Any, axis: int | None, *, exclusive: bool = False, reverse: bool = False, starts: Any = None
) -> Any:
    """`exclusive` leaves each element out of its own sum. The other options are cumprod's."""
    return _scan("cumsum", 0, x, axis, exclusive, reverse, starts)


def linear_recurrence(
    a: Any, b: Any, axis: int, reverse: bool = False, *, starts: Any = None
) -> Any:
    """`h[i] = a[i] * h[i - 1] + b[i]` along the axis, from an h of 0. a and b broadcast.

    h is 0 again before each segment that the mask `starts` marks, as in cumprod.
    """
    shape = np.broadcast_shapes(np.shape(a), np.shape(b))
    axis, starts = normalize_axis_index(axis, len(shape)), _checked_starts(starts, shape)
    if any(isinstance(each, Symbolic) for each in (a, b, starts)):
        given = dict(zip("ab", operands(a, b)[0], strict=True))
        given |= {} if starts is None else {"starts": lift(starts)}
        return step("linear_recurrence", given, axis=axis, reverse=reverse)
    dtype = promote(*(x if type(x) in (int, float) else np.asarray(x).dtype for x in (a, b)), 1.0)
    result = np.array(np.broadcast_to(b, shape), np.promote_types(dtype, "f8"))
    rows, factors = (_rows(x, axis, reverse) for x in (result, np.broadcast_to(a, shape)))
    if starts is not None:
        factors = np.where(_firsts(np.broadcast_to(starts, shape), axis, reverse), 0, factors)
    for at in range(1, len(rows)):
        rows[at] += formulas.absorbing_multiply(factors[at].astype(rows.dtype), rows[at - 1])
    return result.astype(dtype)


def topk(x: Any, k: int, axis: int = -1, *, largest: bool = True) -> tuple[Any, Any]:
    """The k largest or smallest along the axis, in order, and their indices."""
    shape, axis = list(np.shape(x)), normalize_axis_index(axis, np.ndim(x))
    if not 0 <= k <= (length := shape[axis]):
        raise ValueError(f"k must be from 0 to {length}, the length of axis {axis}, not {k}")
    if isinstance(x, Symbolic):
        values = step("topk", {"x": lift(x)}, k=k, axis=axis, largest=largest)
        name = f"{values.name}.indices"
        return values, Traced(values.recorder, name, values.shape, np.dtype("i8"))
    order = np.argsort(np.flip(x, axis) if largest else x, axis, stable=True)
    indices = np.take(length - 1 - np.flip(order, axis) if largest else order, np.arange(k), axis)
    return np.take_along_axis(np.asarray(x), indices, axis), indices


def set_value(x: Any, index: object, value: Any) -> Any:
    """A copy of x with `x[index] = value` done. Write the index as in `np.s_[::2, 3]`."""
    if isinstance(x, Symbolic) or isinstance(value, Symbolic):
        return indexing.set_value(x, index, value)
    result = np.array(x)
    result[index] = value  # type: ignore[call-overload]
    return result


def _scan(
    op: str, identity: int, x: Any, axis: int | None, exclusive: bool, reverse: bool, starts: Any
) -> Any:
    starts = _checked_starts(starts, shape := np.shape(x))
    if isinstance(x, Symbolic) or isinstance(starts, Symbolic):
        return scans.scan(op, x, axis, starts, exclusive=exclusive, reverse=reverse)
    x, axis = np.ravel(x) if axis is None or not shape else np.asarray(x), axis or 0
    rows = _rows(x, axis, reverse)
    if exclusive:
        rows = np.concatenate([np.full_like(rows[:1], identity), rows[:-1]])
    if starts is None:
        found = getattr(np, op)(rows, 0)
    else:
        firsts = _firsts(np.broadcast_to(starts, shape).reshape(x.shape), axis, reverse)
        found = _segmented(
            op, np.where(firsts, x.dtype.type(identity), rows) if exclusive else rows, firsts
        )
    return np.moveaxis(found[:: -1 if reverse else 1], 0, axis)


def _segmented(op: str, rows: Any, firsts: Any) -> Any:
    """Scans down the rows. All segments of one length are scanned in one call."""
    values, begins = np.moveaxis(rows, 0, -1).ravel(), np.flatnonzero(np.moveaxis(firsts, 0, -1))
    found = np.empty(values.shape, summed_dtype(rows.dtype))
    lengths = np.diff(begins, append=values.size)
    for length in np.unique(lengths):
        places = begins[lengths == length, None] + np.arange(length)
        found[places] = getattr(np, op)(values[places], 1)
    return np.moveaxis(found.reshape(*rows.shape[1:], len(rows)), -1, 0)


def _rows(x: Any, axis: int, reverse: bool) -> Any:
    """A view of x whose rows are in the order of the scan."""
    return np.moveaxis(x, axis, 0)[:: -1 if reverse else 1]


def _firsts(starts: Any, axis: int, reverse: bool) -> Any:
    """Marks, as rows, the element of each segment that the scan meets first."""
    firsts = np.roll(_rows(starts, axis, reverse), int(reverse), 0)
    firsts[:1] = True
    return firsts


def _checked_starts(starts: Any, shape: Shape) -> Any:
    if starts is None:
        return None
    mask = starts if isinstance(starts, Symbolic) else np.asarray(starts)
    if mask.dtype != MASK:
        detail = f"starts must be a mask that is true where a segment begins, not {mask.dtype}"
        raise TypeError(f"{detail}; from positions, make one with mask[positions] = True")
    if np.broadcast_shapes(mask.shape, shape) != shape:
        raise ValueError(f"starts has shape {mask.shape}, which does not broadcast to {shape}")
    return mask
