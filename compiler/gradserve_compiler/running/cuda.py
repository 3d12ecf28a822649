"""Runs a schedule on a GPU. A freed buffer is reused only on this stream, so in launch order."""

import cupy

from gradserve_compiler.running import Backend, Bound
from gradserve_kernels.runtime.cuda.runtime import aligned, copy, pace
from gradserve_kernels.runtime.job import Array

_BACKEND = Backend("cuda", cupy.empty, copy, pace)


def run(bound: Bound, /, **tensors: Array) -> None:
    # The forward kernels count on aligned buffers. Only a caller's own input may not be one.
    for name, array in tensors.items():
        if not aligned(array):
            tensors[name] = cupy.empty(array.shape, array.dtype)
            copy(tensors[name], array)
    bound.schedule.execute(_BACKEND, bound.literals, tensors)
