"""A lane is the line of elements that one scan or reduction runs over."""

import math
from collections.abc import Container, Iterable, Sequence
from typing import NamedTuple

from gradserve_core.dtypes import Shape


class Lanes(NamedTuple):
    """A C-ordered tensor seen as (slabs, length, stride), with its lanes along the middle axis."""

    slabs: int
    length: int
    stride: int

    @classmethod
    def along(cls, shape: Shape, axis: int) -> "Lanes":
        length = shape[axis] if shape else 1
        return cls(math.prod(shape[:axis]), length, math.prod(shape[axis + 1 :]))

    @property
    def total(self) -> int:
        return self.slabs * self.stride


def ceil_div(dividend: int, divisor: int) -> int:
    return -(-dividend // divisor)


class Axis(NamedTuple):
    """Strides count elements. `other` is that in a second tensor: 0 if it lacks the axis."""

    size: int
    stride: int
    other: int = 0


def strides_of(shape: Sequence[int]) -> list[int]:
    return [math.prod(shape[axis + 1 :]) for axis in range(len(shape))]


def merged(axes: Iterable[Axis]) -> tuple[Axis, ...]:
    """The same elements in the same order, in as few axes as can be, but at least one."""
    result: list[Axis] = []
    for axis in axes:
        if result and result[-1][1:] == (axis.size * axis.stride, axis.size * axis.other):
            result[-1] = axis._replace(size=result[-1].size * axis.size)
        elif axis.size != 1:
            result.append(axis)
    return tuple(result) or (Axis(1, 1),)


def reducing(shape: Shape, strides: Sequence[int], reduced: Container[int]) -> tuple[Axis, ...]:
    """A tensor's axes, with `other` the stride in its reduction's C-ordered result."""
    result = strides_of([1 if axis in reduced else size for axis, size in enumerate(shape)])
    return merged(
        Axis(size, strides[axis], 0 if axis in reduced else result[axis])
        for axis, size in enumerate(shape)
    )
