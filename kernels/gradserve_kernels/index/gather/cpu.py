"""Gathers with NumPy."""

import numpy as np

from gradserve_kernels.runtime.cpu.chunks import CHUNK_ELEMENTS, Boxes, Index
from gradserve_kernels.runtime.cpu.threads import elements_in_hand, parallel_map
from gradserve_kernels.runtime.job import Array


def run(spec: None, x: Array, indices: Array, out: Array) -> None:
    outer, batch, rows, inner = x.shape
    table = x.reshape(outer, batch * rows, inner)

    def gather(box: Index) -> None:
        places = indices[box[1:3]]
        if batch > 1:
            places = places + rows * np.arange(*box[1].indices(batch))[:, None]
        if inner > CHUNK_ELEMENTS:
            # `take` would first copy these columns of the whole table.
            out[box] = table[box[0], places, box[3]]
        else:
            # In its default mode, `take` writes through a buffer.
            np.take(table[box[0]], places, 1, out[box], "clip")

    parallel_map(gather, Boxes(out.shape, CHUNK_ELEMENTS), out.size)


def workspace(spec: None, out: Array, **inputs: Array) -> int:
    return elements_in_hand(out.size, CHUNK_ELEMENTS) * 24
