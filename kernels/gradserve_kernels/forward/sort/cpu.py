"""Sorts rows with NumPy."""

import numpy as np

from gradserve_kernels.cpu.threads import in_parallel
from gradserve_kernels.job import Array


def run(spec: None, x: Array, out: Array) -> None:
    def work(first: int, last: int) -> None:
        out[first:last] = np.argsort(x[first:last], stable=True)

    in_parallel(work, len(x), x.size)
