"""Multiplies with NumPy."""

import numpy as np

from gradserve_kernels.linalg.matmul import Multiplication
from gradserve_kernels.runtime.job import Array
from gradserve_kernels.runtime.supervision import checkpoint

# Two cores do this much work in a few hundredths of a second. Smaller blocks would be slow on many
# cores.
BLOCK_WORK = 1 << 27


def run(spec: Multiplication, x: Array, y: Array, out: Array) -> None:
    x, y = spec.factors(x, y)
    for in_x, in_y, in_out, adds in spec.product.blocks(BLOCK_WORK):
        checkpoint()
        if adds:
            out[in_out] += np.matmul(x[in_x], y[in_y])
        else:
            np.matmul(x[in_x], y[in_y], out[in_out])


def workspace(spec: Multiplication, **tensors: Array) -> int:
    """Returns 0, since the product's scratch already covers a block's result."""
    return 0
