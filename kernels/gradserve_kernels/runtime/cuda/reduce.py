"""Launches the kernels of reduce.cuh."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from gradserve_kernels.runtime.cuda.reduce_tiling import Cut
from gradserve_kernels.runtime.cuda.runtime import scratch, start
from gradserve_kernels.runtime.job import Array


def rule_options(
    order: float = 0, epsilon: float = 0, split_ties: bool = True, divisor: int = 1
) -> NDArray[Any]:
    """Packs the kernel argument that reduce.cuh calls `Options`."""
    return np.array([(order, epsilon, split_ties, divisor)], "f8, f8, f8, f8")


def summarise(cut: Cut, x: Array, options: NDArray[Any]) -> Array:
    """Launches the kernels of `cut`, and returns the buffer that gets each lane's summary."""
    buffers = [scratch(size) for size in cut.scratch]
    start(cut.summarise, x, cut.geometry, cut.parts, options, buffers[0])
    for level, rows, groups in zip(cut.levels, buffers, buffers[1:], strict=False):
        start(level.launch(cut.join), rows, level.rows, cut.lanes, options, groups)
    return buffers[-1]
