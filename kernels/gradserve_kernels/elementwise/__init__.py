"""Computes a tree of elementwise primitives in one pass over memory.

The tree is bytecode for a small stack machine. Bytecode is data, so a few kernels serve all trees.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from gradserve_core.dtypes import UINT64, DType, Shape, kind_of
from gradserve_core.primitives.elementwise_rules import ELEMENTWISE

MOST_OPERANDS = 8
MOST_INSTRUCTIONS = 32
STACK_DEPTH = 4
WARP_ELEMENTS = 512
# These stand in place of an operand's number.
NOTHING, STACK = MOST_OPERANDS, MOST_OPERANDS + 1
# On a GPU, a primitive with this much work runs in a loop. Unrolled, its code would be too long.
LOOPED_WORK = 5


class StridedView(NamedTuple):
    """Elements of a C-ordered buffer. `start` and `strides` count elements."""

    shape: Shape
    strides: tuple[int, ...]
    start: int = 0


class Operand(NamedTuple):
    """A view with the bytecode's shape. Without a view it is one number: the literal in `slot` if
    there is one, and else `number`.
    """

    dtype: DType
    view: StridedView | None
    number: Any = 0
    slot: int | None = None

    def scalar(self, literals: Sequence[float], machine: DType) -> Any:
        """Its number, rounded to its own dtype and then held in the machine's."""
        found = np.array(self.number if self.slot is None else literals[self.slot], self.dtype)
        return (found if machine.kind == "c" else found.real).astype(machine)


class Instruction(NamedTuple):
    """Replaces the top of the stack with `op` of it, rounded to `dtype`.

    An op is an elementwise primitive's name, "copy", which only rounds, or "load", which pushes
    `operand`. A second argument is `operand`, or is popped too if that is STACK. `is_swapped`
    exchanges the two. If `takes_stack(op)`, all arguments are popped, and the last was on top.
    """

    op: str
    operand: int
    is_swapped: bool
    dtype: DType


@dataclass(frozen=True, eq=False)
class Bytecode:
    """Its inputs are named by their operands' numbers, and `out` is the buffer of `target`.

    With `is_summed`, `out` instead gets `partial_sums` numbers that add up to the results' sum.
    """

    machine: DType
    code: tuple[Instruction, ...]
    operands: tuple[Operand, ...]
    target: StridedView
    dtype: DType
    is_summed: bool

    @cached_property
    def literals(self) -> list[tuple[int, int, DType]]:
        """For each operand that is a literal: its place, its slot and its dtype."""
        numbered = enumerate(self.operands)
        return [(at, each.slot, each.dtype) for at, each in numbered if each.slot is not None]

    @property
    def work_per_element(self) -> int:
        """A lower estimate, in the units of `Job.work`."""
        work = 2 + sum(min(3, work_of(instruction.op)) for instruction in self.code)
        # A sum is formed in 64 bits, so narrower results are converted first.
        return work + 2 * (self.is_summed and self.machine.itemsize < 8)

    @property
    def work(self) -> int:
        return math.prod(self.target.shape) * self.work_per_element


def work_of(op: str) -> int:
    return ELEMENTWISE[op].work if op in ELEMENTWISE else 1


def takes_stack(op: str) -> bool:
    return op in ELEMENTWISE and (ELEMENTWISE[op].arity > 2 or work_of(op) >= LOOPED_WORK)


def machine_for(dtype: DType) -> DType:
    """The dtype in which values of that one are computed."""
    if kind_of(dtype) == "f":
        return np.dtype("f8" if dtype.itemsize == 8 else "f4")
    return dtype if dtype == UINT64 else np.dtype("c16" if dtype.kind == "c" else "i8")


def partial_sums(size: int) -> int:
    """How many summed bytecode writes: one for each warp, and few enough for one block to add."""
    return min(-(-size // WARP_ELEMENTS), 16384)
