"""Swaps rows with NumPy, by working out their new order first."""

import numpy as np

from gradserve_kernels.linalg.stacks import check_faults, parts
from gradserve_kernels.linalg.swap import BAD_PIVOT, Swaps
from gradserve_kernels.runtime.job import Array
from gradserve_kernels.runtime.supervision import checkpoint

CHUNK_ELEMENTS = 1 << 18


def run(spec: Swaps, pivots: Array, b: Array, out: Array) -> None:
    for part in parts(len(b), CHUNK_ELEMENTS // (spec.n * spec.k)):
        is_bad = ((pivots[part] < 0) | (pivots[part] >= spec.n)).any(1)
        check_faults(is_bad, part.start, spec.stack, BAD_PIVOT)
        order = _order(pivots[part], range(spec.n)[:: -1 if spec.reverse else 1])
        matrices = np.arange(part.start, part.stop)[:, None]
        for columns in parts(spec.k, CHUNK_ELEMENTS // order.size):
            checkpoint()
            out[part, :, columns] = b[matrices, order, columns]


def _order(pivots: Array, rows: range) -> Array:
    """For each row of the result, the row that it comes from."""
    count, n = pivots.shape
    if count < 16:
        # Lists are quicker than arrays that have so few elements.
        lists = [list(range(n)) for _ in range(count)]
        for listed, swaps in zip(lists, pivots.tolist(), strict=True):
            for row in rows:
                listed[row], listed[swaps[row]] = listed[swaps[row]], listed[row]
        return np.array(lists)
    order, matrices = np.tile(np.arange(n), (count, 1)), np.arange(count)
    for row in rows:
        other = matrices, pivots[:, row]
        order[:, row], order[other] = order[other], order[:, row].copy()
    return order


def workspace(spec: Swaps, b: Array, **tensors: Array) -> int:
    return int(min(b.size, max(CHUNK_ELEMENTS, spec.n)) * 96)
