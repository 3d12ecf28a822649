"""Gathers with NumPy."""

import numpy as np

from gradserve_kernels.runtime.cpu.chunks import CHUNK_ELEMENTS, Boxes, Index
from gradserve_kernels.runtime.cpu.threads import elements_in_hand, parallel_map
from gradserve_kernels.runtime.job import Array


def run(spec: None, x: Array, indices: Array, out: Array) -> None:
    def gather(box: Index) -> None:
        out[box] = np.take_along_axis(x[box[0]], indices[box], 1)

    parallel_map(gather, Boxes(out.shape, CHUNK_ELEMENTS), out.size)


def workspace(spec: None, out: Array, **inputs: Array) -> int:
    return elements_in_hand(out.size, CHUNK_ELEMENTS) * 24
