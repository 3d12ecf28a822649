"""Gathers with NumPy."""

import numpy as np

from gradserve_kernels.job import Array


def run(spec: None, x: Array, indices: Array, out: Array) -> None:
    out[...] = np.take_along_axis(x, indices, 1)
