"""Runs a graph on the GPU. A freed buffer is reused only on this stream, so in launch order."""

import cupy

from gradserve_kernels.graph.schedule import Schedule
from gradserve_kernels.runtime.cuda.runtime import aligned, copy, pace
from gradserve_kernels.runtime.job import Array


def run(schedule: Schedule, **tensors: Array) -> None:
    # The forward kernels count on aligned buffers. Only a caller's own input may not be one.
    for name, array in tensors.items():
        if not aligned(array):
            tensors[name] = cupy.empty(array.shape, array.dtype)
            copy(tensors[name], array)
    schedule.execute("cuda", cupy.empty, pace, tensors)
