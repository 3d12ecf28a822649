"""Chooses the kernels of kernel.cu for an assignment, and their launches."""

import math
from collections.abc import Iterator
from functools import lru_cache
from pathlib import Path
from typing import Any, NamedTuple

from numpy.typing import NDArray

from gradserve_core.dtypes import MAX_RANK, DType
from gradserve_kernels.index.set_value_backward import Assignment
from gradserve_kernels.reduce.forward import plan as reduce_plan
from gradserve_kernels.runtime.cuda.grid import divisor, flat_grid, in_vectors, streaming_run
from gradserve_kernels.runtime.cuda.launch import (
    BITS,
    VECTOR_BYTES,
    Kernel,
    Launch,
    Limits,
    int64_struct,
)
from gradserve_kernels.runtime.lanes import Axis, reducing, strides_of

SOURCE = Path(__file__).with_name("kernel.cu")


class Clearing(NamedTuple):
    launch: Launch
    grid: NDArray[Any]
    window: NDArray[Any]


@lru_cache(maxsize=1024)
def plan_clearing(assignment: Assignment, itemsize: int, aligned: bool) -> Clearing:
    """Plans the kernel that writes x_grad. The window must not be empty."""
    sizes, slices = _merged_slices(assignment)
    axes = [Axis(size, stride) for size, stride in zip(sizes, strides_of(sizes), strict=True)]
    vectors = in_vectors(axes, VECTOR_BYTES // itemsize) if aligned else None
    run = streaming_run(itemsize, vectors is not None)
    grid = flat_grid(vectors or axes, run, itemsize, multiples=[taken.step for taken in slices])
    fields = [grid.spacing]
    for taken in reversed(slices):
        fields += [taken[0], taken[-1], -taken[0] % taken.step, *divisor(taken.step)]
    fields += [0] * 6 * (MAX_RANK - len(slices))
    launch = grid.launch(Kernel(SOURCE, f"clear_window<{BITS[itemsize]}, {run}>"))
    return Clearing(launch, int64_struct(*grid.fields()), int64_struct(*fields))


@lru_cache(maxsize=1024)
def plan_gathering(
    assignment: Assignment, dtype: DType, aligned: bool, limits: Limits
) -> tuple[int, reduce_plan.Plan]:
    """Returns the window's offset, and the plan that copies or sums it into value_grad.

    The window must not be empty.
    """
    shape, window, summed = assignment
    pairs = list(zip(window, strides_of(shape), strict=True))
    start = sum(taken.start * stride for taken, stride in pairs)
    axes = reducing(
        tuple(map(len, window)), [taken.step * stride for taken, stride in pairs], summed
    )
    size = dtype.itemsize
    if all(axis.other or axis.size == 1 for axis in axes):
        vectors = in_vectors(axes, VECTOR_BYTES // size, start) if aligned else None
        run = streaming_run(size, vectors is not None)
        grid = flat_grid(vectors or axes, run, size)
        kernel = Kernel(SOURCE, f"copy_window<{BITS[size]}, {run}>")
        return start, reduce_plan.Plan(grid.launch(kernel), int64_struct(*grid.fields()))

    return start, reduce_plan.plan_strided("SumFold", axes, dtype, False, limits)


def kernels_for(dtype: DType) -> Iterator[Kernel]:
    """Yields every kernel that the plans can choose."""
    size = dtype.itemsize
    for run in (streaming_run(size, True), streaming_run(size, False)):
        for name in ("clear_window", "copy_window"):
            yield Kernel(SOURCE, f"{name}<{BITS[size]}, {run}>")
    yield from reduce_plan.kernels_of("SumFold", dtype, [False])


def _merged_slices(assignment: Assignment) -> tuple[list[int], list[range]]:
    """Returns the axes' sizes and their slices, in ascending order and with fewer axes.

    An axis that is selected in full is merged into the one before it, if that one's step is 1.
    """
    sizes, slices = [1], [range(1)]
    for size, taken in zip(assignment.shape, assignment.window, strict=True):
        taken, last = taken[:: int(math.copysign(1, taken.step))], slices[-1]
        if sizes[-1] == 1:
            sizes[-1], slices[-1] = size, taken
        elif len(taken) == size and (last.step == 1 or size == 1):
            sizes[-1] *= size
            slices[-1] = range(last[0] * size, (last[-1] + 1) * size, last.step)
        else:
            sizes.append(size)
            slices.append(taken)
    return sizes, slices
