"""A lane is the line of elements that one scan or reduction runs over."""

import math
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
