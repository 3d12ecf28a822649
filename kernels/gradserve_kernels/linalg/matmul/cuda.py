"""Multiplies with cuBLAS, through CuPy."""

import cupy

from gradserve_kernels.linalg.matmul import Product
from gradserve_kernels.runtime.compiling import compiling
from gradserve_kernels.runtime.cuda.launch import SLICE_WORK
from gradserve_kernels.runtime.cuda.runtime import copy, pace
from gradserve_kernels.runtime.job import Array


def run(product: Product, x: Array, y: Array, out: Array) -> None:
    if product.work <= SLICE_WORK:
        with compiling(__name__, x.dtype):
            copy(out, cupy.ascontiguousarray(_multiplied(x, y)))
        return
    for in_x, in_y, in_out, adds in product.blocks(SLICE_WORK):
        pace(SLICE_WORK)
        with compiling(__name__, x.dtype, adds):
            if adds:
                cupy.add(out[in_out], _multiplied(x[in_x], y[in_y]), out[in_out])
            else:
                out[in_out] = _multiplied(x[in_x], y[in_y])


def _multiplied(x: Array, y: Array) -> Array:
    return cupy.matmul(x[0], y[0])[None] if len(x) == 1 else cupy.matmul(x, y)
