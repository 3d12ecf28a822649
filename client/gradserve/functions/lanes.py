"""Scans, topk and set_value."""

from itertools import pairwise
from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_index

from gradserve.tracing.rules import indexing, scans
from gradserve.tracing.steps import lift, operands, step
from gradserve.tracing.values import Symbolic, Traced
from gradserve_core.dtypes import promote
from gradserve_core.primitives import formulas


def cumprod(x: Any, axis: int | None, *, exclusive: bool = False, reverse: bool = False) -> Any:
    """`exclusive` leaves each element out of its own product; `reverse` starts from the far end."""
    return _scan("cumprod", 1, x, axis, exclusive, reverse)


def cumsum(x: Any, axis: int | None, *, exclusive: bool = False, reverse: bool = False) -> Any:
    """`exclusive` leaves each element out of its own sum; `reverse` starts from the far end."""
    return _scan("cumsum", 0, x, axis, exclusive, reverse)


def linear_recurrence(a: Any, b: Any, axis: int, reverse: bool = False) -> Any:
    """`h[i] = a[i] * h[i - 1] + b[i]` along the axis, from an h of 0. a and b broadcast."""
    shape = np.broadcast_shapes(np.shape(a), np.shape(b))
    axis = normalize_axis_index(axis, len(shape))
    if isinstance(a, Symbolic) or isinstance(b, Symbolic):
        given = dict(zip("ab", operands(a, b)[0], strict=True))
        return step("linear_recurrence", given, axis=axis, reverse=reverse)
    dtype = promote(*(x if type(x) in (int, float) else np.asarray(x).dtype for x in (a, b)), 1.0)
    result = np.array(np.broadcast_to(b, shape), np.promote_types(dtype, "f8"))
    rows, factors = (np.moveaxis(x, axis, 0) for x in (result, np.broadcast_to(a, shape)))
    for before, at in pairwise(range(len(rows))[:: -1 if reverse else 1]):
        rows[at] += formulas.absorbing_multiply(factors[at].astype(rows.dtype), rows[before])
    return result.astype(dtype)


def topk(x: Any, k: int, axis: int = -1, *, largest: bool = True) -> tuple[Any, Any]:
    """The k largest or smallest along the axis, in order, and their indices."""
    shape, axis = list(np.shape(x)), normalize_axis_index(axis, np.ndim(x))
    if not 0 <= k <= (length := shape[axis]):
        raise ValueError(f"k must be from 0 to {length}, the length of axis {axis}, not {k}")
    if isinstance(x, Symbolic):
        values = step("topk", {"x": lift(x)}, k=k, axis=axis, largest=largest)
        name = f"{values.name}.indices"
        return values, Traced(values.trace, name, values.shape, np.dtype("i8"))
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


def _scan(op: str, identity: int, x: Any, axis: int | None, exclusive: bool, reverse: bool) -> Any:
    if isinstance(x, Symbolic):
        return scans.scan(op, x, axis, exclusive=exclusive, reverse=reverse)
    x, axis = np.ravel(x) if axis is None or not np.ndim(x) else np.asarray(x), axis or 0
    rows = np.moveaxis(x, axis, 0)[:: -1 if reverse else 1]
    if exclusive:
        rows = np.concatenate([np.full_like(rows[:1], identity), rows[:-1]])
    return np.moveaxis(getattr(np, op)(rows, 0)[:: -1 if reverse else 1], 0, axis)
