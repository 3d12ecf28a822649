"""A run of elementwise steps as one pass over memory.

The run is a program for a small stack machine. Programs are data, so four kernels serve them all.
"""

import math
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from gradserve_core.dtypes import DType, Shape

MOST_OPERANDS = 8
MOST_INSTRUCTIONS = 32
STACK_DEPTH = 2
WARP_ELEMENTS = 512
# In place of an operand's number.
NOTHING, STACK = MOST_OPERANDS, MOST_OPERANDS + 1
# The ops that cost more than an addition.
_WORK = dict.fromkeys(["exp", "expm1", "log", "log1p", "tanh", "sigmoid", "power"], 3)


class StridedView(NamedTuple):
    """Elements of a C-ordered buffer. `start` and `strides` count elements."""

    shape: Shape
    strides: tuple[int, ...]
    start: int = 0


class Operand(NamedTuple):
    """A window with the program's shape, or with none the constant `value`."""

    dtype: DType
    window: StridedView | None
    value: complex = 0


class Instruction(NamedTuple):
    """Sets `held = op(held, operand)`, or the other way round, and rounds that to `dtype`.

    An op is a NumPy ufunc's name, "sigmoid", "copy", or "load", which pushes what is held.
    `keep(x, mask)` is x or 0, and `drop` is its opposite.
    """

    op: str
    operand: int
    is_swapped: bool
    dtype: DType


@dataclass(frozen=True, eq=False)
class Program:
    """Its inputs are named by their operands' numbers, and `out` is the buffer of `target`.

    With `is_summed`, `out` instead gets `partial_sums` numbers that add up to the results' sum.
    """

    machine: DType
    code: tuple[Instruction, ...]
    operands: tuple[Operand, ...]
    target: StridedView
    dtype: DType
    is_summed: bool

    @property
    def work_per_element(self) -> int:
        """In the units of `Job.work`."""
        work = 2 + sum(_WORK.get(instruction.op, 1) for instruction in self.code)
        # A sum is formed in 64 bits, so narrower results are converted first.
        return work + 2 * (self.is_summed and self.machine.itemsize < 8)

    @property
    def work(self) -> int:
        return math.prod(self.target.shape) * self.work_per_element


def machine_for(dtype: DType) -> DType:
    """The dtype that is computed in. bfloat16's kind is V."""
    if dtype.kind in "fV":
        return np.dtype("f8" if dtype.itemsize == 8 else "f4")
    return np.dtype("c16" if dtype.kind == "c" else "i8")


def partial_sums(size: int) -> int:
    """How many a summed program writes: one for each warp, and few enough for one block to add."""
    return min(-(-size // WARP_ELEMENTS), 16384)
