"""Checks indices with NumPy."""

import numpy as np

from gradserve_kernels.index.check import Bounds
from gradserve_kernels.runtime.cpu.chunks import CHUNK_ELEMENTS
from gradserve_kernels.runtime.cpu.threads import elements_in_hand, parallel_map
from gradserve_kernels.runtime.job import Array


def run(bounds: Bounds, indices: Array, out: Array) -> None:
    given, checked = indices.reshape(-1), out.reshape(-1)

    def first_fault(start: int) -> int | None:
        part = checked[start : start + CHUNK_ELEMENTS]
        part[:] = given[start : start + CHUNK_ELEMENTS]
        least = part.min()
        if least < bounds.least or part.max() >= bounds.length:
            return int(part[np.argmax((part < bounds.least) | (part >= bounds.length))])
        if least < 0:
            np.add(part, bounds.length, out=part, where=part < 0)
        return None

    for fault in parallel_map(first_fault, range(0, out.size, CHUNK_ELEMENTS), out.size):
        if fault is not None:
            raise bounds.error(fault)


def workspace(bounds: Bounds, indices: Array, out: Array) -> int:
    return 3 * elements_in_hand(out.size, CHUNK_ELEMENTS)
