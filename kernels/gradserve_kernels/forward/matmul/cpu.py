"""Multiplies with NumPy."""

import numpy as np

from gradserve_kernels.job import Array


def run(spec: None, x: Array, y: Array, out: Array) -> None:
    np.matmul(x, y, out)
