"""Multiplies with cuBLAS, through CuPy."""

import cupy

from gradserve_kernels.compiling import compiling
from gradserve_kernels.cuda.runtime import copy
from gradserve_kernels.job import Array


def run(spec: None, x: Array, y: Array, out: Array) -> None:
    with compiling(__name__, x.dtype):
        product = cupy.matmul(x[0], y[0]) if len(x) == 1 else cupy.matmul(x, y)
        copy(out, cupy.ascontiguousarray(product))
