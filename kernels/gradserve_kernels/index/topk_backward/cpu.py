"""Computes topk's gradient on the CPU.

The threads divide up groups of lanes, and check each group's indices as they go. runtime/lanes.py
defines the term lane.
"""

import numpy as np

from gradserve_kernels.index.topk_backward import Scatter
from gradserve_kernels.index.topk_backward.faults import bad_index
from gradserve_kernels.runtime.cpu.chunks import CHUNK_ELEMENTS, Boxes, Index, fill
from gradserve_kernels.runtime.cpu.threads import elements_in_hand, parallel_map
from gradserve_kernels.runtime.job import Array
from gradserve_kernels.runtime.supervision import checkpoint


def run(scatter: Scatter, indices: Array, out_grad: Array, x_grad: Array) -> None:
    fill(x_grad, np.zeros((), x_grad.dtype))
    if not indices.size:
        return
    (slabs, length, stride), k = scatter.lanes, scatter.k
    target = x_grad.reshape(scatter.lanes)
    places, values = (each.reshape(slabs, k, stride) for each in (indices, out_grad))
    pieces = range(0, k, CHUNK_ELEMENTS)

    def put(group: Index) -> None:
        in_slabs, in_columns = group
        lanes = target[in_slabs, :, in_columns]

        def refuse_any(is_bad: Array, found: Array, first: int) -> None:
            if is_bad.any():
                at = np.unravel_index(is_bad.argmax(), is_bad.shape)
                place = np.add(at, (in_slabs.start, first, in_columns.start))
                entry = int(np.ravel_multi_index(place, places.shape))
                raise bad_index(scatter, indices.shape, entry, int(found[at]))

        for first in pieces:
            checkpoint()
            piece = places[in_slabs, first : first + CHUNK_ELEMENTS, in_columns]
            ordered = np.sort(piece, 1)
            if ordered[:, 0].min() < 0 or ordered[:, -1].max() >= length:
                refuse_any((piece < 0) | (piece >= length), piece, first)
            refuse_any(ordered[:, 1:] == ordered[:, :-1], ordered, first)
            if len(pieces) > 1:
                # The gradient is still all zeros, so it can mark the places that pieces have taken.
                refuse_any(np.take_along_axis(lanes, ordered, 1) != 0, ordered, first)
                np.put_along_axis(lanes, ordered, 1, 1)
        for first in pieces:
            checkpoint()
            box = (in_slabs, slice(first, first + CHUNK_ELEMENTS), in_columns)
            np.put_along_axis(lanes, places[box], values[box], 1)

    parallel_map(put, Boxes((slabs, stride), CHUNK_ELEMENTS // k), indices.size)


def workspace(scatter: Scatter, indices: Array, **others: Array) -> int:
    return elements_in_hand(indices.size, CHUNK_ELEMENTS) * 32
