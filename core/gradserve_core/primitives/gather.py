"""Primitives that pick and place rows at indices that are known only when the program runs.

A table has the shape (outer, batch, rows, inner). Its indices are int64 of shape (batch, k), so
each member of the batch has its own, and they are shared along `outer` and `inner`. They must be
in range, which CHECKED_INDICES sees to. `is_unique` promises that a member's indices all differ.
"""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from gradserve_core.dtypes import Shape, TensorType
from gradserve_core.ir import Example, Primitive, Value, constant, is_known
from gradserve_core.primitives.index import INDEX
from gradserve_core.primitives.rules import flat, floats, with_batch
from gradserve_core.primitives.shape import moveaxis, reshape


def gather_last(x: Value, indices: Value, is_unique: bool = False) -> Value:
    """Picks along the last axis. The indices are in range, and have x's other axes."""
    lanes = math.prod(x.shape[:-1])
    batch = reshape(indices, (lanes, indices.shape[-1]))
    found = GATHER(reshape(x, (1, lanes, x.shape[-1], 1)), batch, is_unique=is_unique)
    return reshape(found, indices.shape)


def _with_rows(shape: Shape, rows: int) -> Shape:
    return (*shape[:2], rows, shape[3])


def _batch(
    primitive: Primitive, size: int, is_batched: list[bool], *operands: Value, **params: Any
) -> Value:
    """The new axis joins `outer` if the indices are shared, and otherwise `batch`."""
    if not is_batched[1]:
        (x, indices), outer = operands, operands[0].shape[1]
        found = primitive(reshape(x, (size * outer, *x.shape[2:])), indices, **params)
        return reshape(found, (size, outer, *found.shape[1:]))
    x, indices = with_batch(size, is_batched, operands)
    _, outer, batch, *rest = x.shape
    joined = reshape(moveaxis(x, 0, 1), (outer, size * batch, *rest))
    found = primitive(joined, reshape(indices, (size * batch, indices.shape[2])), **params)
    return moveaxis(reshape(found, (outer, size, batch, *found.shape[2:])), 1, 0)


def _batch_gather(
    size: int, is_batched: list[bool], x: Value, indices: Value, is_unique: bool
) -> Value:
    if is_batched[0]:
        return _batch(GATHER, size, is_batched, x, indices, is_unique=is_unique)
    # A shared table is not copied. It is read once, at the indices of the whole batch.
    (outer, batch, _, inner), k = x.shape, indices.shape[2]
    found = GATHER(x, reshape(moveaxis(indices, 0, 1), (batch, size * k)), is_unique=False)
    return moveaxis(reshape(found, (outer, batch, size, k, inner)), 2, 0)


def _scattered(x: Value, indices: Value, rows: int, **params: Any) -> TensorType:
    return TensorType(_with_rows(x.shape, rows), x.dtype)


def _simplify_scatter(x: Value, indices: Value, **params: Any) -> Value | None:
    is_zero = is_known(x, 0) or not x.size
    return constant(*_scattered(x, indices, **params), 0) if is_zero else None


def _transpose_gather(
    g: Value, is_linear: Sequence[bool], x: Value, indices: Value, is_unique: bool
) -> list[Value]:
    return [SCATTER_ADD(g, indices, rows=x.shape[2], is_unique=is_unique)]


_REPEATED, _UNIQUE = np.array([[3, 0, 3], [1, 2, 2]]), np.array([[3, 0, 1], [1, 2, 0]])
_INDICES = [(_REPEATED, False), (_UNIQUE, True)]

# Gives the indices as int64, counted from the front, or stops the program with `fault`, which has
# {} in place of the bad index. With `wraps`, a negative index counts from the end.
CHECKED_INDICES: Primitive = Primitive(
    name="checked_indices",
    type_rule=lambda indices, **params: TensorType(indices.shape, INDEX),
    jvp=flat,
    batch=lambda size, is_batched, indices, **params: CHECKED_INDICES(indices, **params),
    examples=[Example([np.array([[2, -3, 0]], "i4")], {"length": 3, "wraps": True, "fault": ""})],
)
GATHER: Primitive = Primitive(
    name="gather",
    type_rule=lambda x, indices, is_unique: _scattered(x, indices, indices.shape[1]),
    linear=[0],
    transpose=_transpose_gather,
    batch=_batch_gather,
    examples=[Example([floats(2, 2, 4, 3), at], {"is_unique": flag}) for at, flag in _INDICES],
)
# Adds x's k rows into a table of zeros. With `is_unique` they are just put there, so an index may
# repeat after all if it brings the same value each time and no derivative is taken.
SCATTER_ADD: Primitive = Primitive(
    name="scatter_add",
    type_rule=_scattered,
    linear=[0],
    transpose=lambda g, is_linear, x, indices, rows, is_unique: [
        GATHER(g, indices, is_unique=is_unique)
    ],
    batch=lambda *arguments, **params: _batch(SCATTER_ADD, *arguments, **params),
    simplify=_simplify_scatter,
    examples=[
        Example([floats(2, 2, 3, 2), at], {"rows": 4, "is_unique": flag}) for at, flag in _INDICES
    ],
)
# Gives the greatest value that each row gets, or the dtype's lowest if it gets none. It serves to
# choose among the values, so it has no derivative. x is int64, float32 or float64, and not empty.
SCATTER_MAX: Primitive = Primitive(
    name="scatter_max",
    type_rule=_scattered,
    jvp=flat,
    batch=lambda *arguments, **params: _batch(SCATTER_MAX, *arguments, **params),
    examples=[Example([TensorType((2, 2, 3, 2), INDEX), _REPEATED], {"rows": 4})],
)
