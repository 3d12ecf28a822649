"""Multiplies with NumPy."""

import numpy as np

from gradserve_kernels.linalg.matmul import Product
from gradserve_kernels.runtime.job import Array
from gradserve_kernels.runtime.supervision import checkpoint

# Two cores take a few hundredths of a second for this. Smaller blocks would slow many cores down.
BLOCK_WORK = 1 << 27


def run(product: Product, x: Array, y: Array, out: Array) -> None:
    for in_x, in_y, in_out, adds in product.blocks(BLOCK_WORK):
        checkpoint()
        if adds:
            out[in_out] += np.matmul(x[in_x], y[in_y])
        else:
            np.matmul(x[in_x], y[in_y], out[in_out])


def workspace(product: Product, **tensors: Array) -> int:
    """The product's scratch already covers a block's result."""
    return 0
