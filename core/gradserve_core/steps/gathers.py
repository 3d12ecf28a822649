"""Steps that read at arrays of indices. A negative index counts from the end of its axis."""

import math
import operator
from collections.abc import Callable, Mapping, Sequence
from functools import reduce
from typing import NamedTuple

from gradserve_core.checks import check_axes, check_axis, wrong
from gradserve_core.dtypes import Shape
from gradserve_core.errors import InvalidArgumentError
from gradserve_core.ir import Value, constant
from gradserve_core.primitives.gather import CHECKED_INDICES, GATHER
from gradserve_core.primitives.index import INDEX
from gradserve_core.primitives.scan import arange
from gradserve_core.primitives.shape import broadcast, reshape
from gradserve_core.steps.operands import check_broadcast, in_dtype


class Places(NamedTuple):
    """Says which rows of x are meant, if x is seen as a table. `shape` is that of `x[index]`."""

    table: Shape
    rows: Value
    shape: Shape

    @property
    def picked(self) -> Shape:
        return (*self.table[:2], self.rows.shape[1], self.table[3])

    def read(self, x: Value) -> Value:
        return reshape(GATHER(reshape(x, self.table), self.rows, is_unique=False), self.shape)


def out_of_range(index: object, axis: int, length: int) -> str:
    return f"index {index} is out of range for axis {axis}, whose length is {length}"


def checked(field: str, indices: Value, length: int, wraps: bool, fault: str) -> Value:
    if indices.dtype.kind not in "iu":
        raise InvalidArgumentError(f"{field} must have integers, not {indices.dtype}", field)
    given = in_dtype(indices, indices.dtype)
    return CHECKED_INDICES(given, length=length, wraps=wraps, fault=fault)


def along(indices: Value, shape: Shape, axis: int, wraps: bool = True) -> Value:
    return checked("indices", indices, shape[axis], wraps, out_of_range("{}", axis, shape[axis]))


def locate(shape: Shape, indices: Sequence[Value], axes: object) -> Places:
    listed = check_axes("axes", axes, len(shape))
    if len(listed) != len(indices) or listed != sorted(listed) or not shape:
        raise wrong("axes", f"{len(indices)} of x's {len(shape)} axes, in ascending order", axes)
    first, end = listed[0], listed[-1] + 1
    between = [axis for axis in range(first, end) if axis not in listed]
    common = check_broadcast(*(each.shape for each in indices))
    taken = (*common, *(shape[axis] for axis in between))
    positions = {
        axis: reshape(along(each, shape, axis), (*each.shape, *[1] * len(between)))
        for axis, each in zip(listed, indices, strict=True)
    }
    for place, axis in enumerate(between):
        positions[axis] = _count(shape[axis], len(between) - 1 - place)
    table = (math.prod(shape[:first]), 1, math.prod(shape[first:end]), math.prod(shape[end:]))
    rows = reshape(broadcast(_flat(positions, shape[:end]), taken), (1, math.prod(taken)))
    return Places(table, rows, (*shape[:first], *taken, *shape[end:]))


def _count(length: int, axes_after: int) -> Value:
    return reshape(arange(length), (length, *[1] * axes_after))


def _flat(positions: Mapping[int, Value], shape: Shape) -> Value:
    """The offset in C order of the element that has these positions on some axes, and else 0."""
    terms = (each * math.prod(shape[axis + 1 :]) for axis, each in positions.items())
    return reduce(operator.add, terms, constant((), INDEX, 0))


def gather(x: Value, indices: Sequence[Value], axes: Sequence[int]) -> Value:
    """Indexes each of the axes with its own integers, which broadcast together.

    Their common shape takes the place of the first of those axes, and the others are dropped.
    """
    return locate(x.shape, indices, axes).read(x)


def take_along_axis(x: Value, indices: Value, axis: int = -1) -> Value:
    """x and the indices have one rank, and broadcast on the other axes."""
    rank, axis = len(x.shape), check_axis("axis", axis, len(x.shape))
    if len(indices.shape) != rank or not rank:
        raise InvalidArgumentError("x and indices must have one rank, of 1 or more", "indices")
    shape = check_broadcast((*x.shape[:axis], 1, *x.shape[axis + 1 :]), indices.shape)
    # The leading axes that they share are the batch. The trailing ones that only x has are rows.
    first = next((n for n in range(axis) if x.shape[n] != shape[n]), axis)
    end = 1 + max(n for n in range(axis, rank) if n == axis or indices.shape[n] != 1)
    positions = {n: _count(x.shape[n], end - 1 - n) for n in range(first, end) if x.shape[n] != 1}
    positions[axis] = reshape(along(indices, x.shape, axis), indices.shape[:end])
    batch, rows = math.prod(shape[:first]), broadcast(_flat(positions, x.shape[:end]), shape[:end])
    table = (1, batch, math.prod(x.shape[first:end]), math.prod(x.shape[end:]))
    return Places(table, reshape(rows, (batch, math.prod(shape[first:end]))), shape).read(x)


STEPS: dict[str, Callable[..., Value]] = {step.__name__: step for step in (gather, take_along_axis)}
