"""Describes strided tensors to grid.cuh."""

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

from gradserve_core.dtypes import MAX_RANK
from gradserve_kernels.cuda.launch import VECTOR_BYTES, Kernel, Launch
from gradserve_kernels.lanes import Axis, ceil_div

FLAT_THREADS = 256
CACHE_LINE = 128


class Run(NamedTuple):
    """A thread's share: `packets` accesses of `width` elements each."""

    width: int
    packets: int

    def __str__(self) -> str:
        return f"Run<{self.width}, {self.packets}>"


def flat_runs(itemsize: int) -> tuple[Run, Run]:
    """For kernels that only stream: the run with vectors, and the one without."""
    return Run(VECTOR_BYTES // itemsize, 4), Run(1, min(16, 64 // itemsize))


def in_vectors(axes: Sequence[Axis], width: int, start: int = 0) -> list[Axis] | None:
    """The axes with the innermost counted in vectors, if every vector is whole and aligned."""
    *outer, inner = axes
    if inner.stride != 1 or any(n % width for n in (start, inner.size, *(a.stride for a in outer))):
        return None
    return [*outer, Axis(inner.size // width, width, inner.other * width)]


def divisor(value: int) -> tuple[int, int, int]:
    """The fields of a `Divisor`, which is exact for numbers below 2^63."""
    shift = (value - 1).bit_length()
    magic = (1 << 63 + shift) // value + 1
    return value, magic - (1 << 64), shift


class Grid(NamedTuple):
    """`axes`, outermost first, with the one at `run_axis` shared out in runs of `packets`."""

    axes: Sequence[Axis]
    run_axis: int = 0
    packets: int = 1

    @property
    def spacing(self) -> int:
        """The distance, along the run's axis, between a thread's packets."""
        return ceil_div(self.axes[self.run_axis].size, self.packets)

    @property
    def sizes(self) -> list[int]:
        return [self.spacing if n == self.run_axis else a.size for n, a in enumerate(self.axes)]

    @property
    def slots(self) -> int:
        return math.prod(self.sizes)

    def fields(self) -> list[int]:
        rank, run = len(self.axes), self.axes[self.run_axis]
        fields = [self.slots, rank, rank - 1 - self.run_axis, *divmod(run.size, self.spacing)]
        fields += [run.stride * self.spacing, run.other * self.spacing]
        for size, axis in zip(self.sizes[::-1], self.axes[::-1], strict=True):
            fields += [*divisor(size), axis.stride, axis.other]
        return fields + [0] * 5 * (MAX_RANK - rank)

    def launch(self, kernel: Kernel) -> Launch:
        """With a thread for each slot."""
        return Launch(kernel, (ceil_div(self.slots, FLAT_THREADS),), (FLAT_THREADS,))


def flat_grid(
    axes: Sequence[Axis], run: Run, itemsize: int, cost: Callable[[Axis], float] = lambda axis: 1
) -> Grid:
    """The grid with the fewest idle threads whose warps still touch whole cache lines.

    `cost` weighs the choice of the run's axis. Of equals, the innermost keeps a block's work close.
    """

    def badness(grid: Grid) -> float:
        together = math.prod(grid.sizes[grid.run_axis :]) * run.width * itemsize
        return grid.slots * cost(axes[grid.run_axis]) * math.sqrt(max(1, 2 * CACHE_LINE / together))

    return min((Grid(axes, n, run.packets) for n in reversed(range(len(axes)))), key=badness)
