"""Sorts rows with CuPy, whose sort is stable."""

import cupy

from gradserve_kernels.compiling import compiling
from gradserve_kernels.cuda.runtime import copy
from gradserve_kernels.job import Array


def run(spec: None, x: Array, out: Array) -> None:
    with compiling(__name__, x.dtype):
        copy(out, cupy.ascontiguousarray(cupy.argsort(x)))
