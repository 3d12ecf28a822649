"""Finds and names a bad index, on the host."""

import numpy as np

from gradserve_core.errors import InvalidArgumentError
from gradserve_kernels.job import Array
from gradserve_kernels.ops.topk import Scatter


def check_indices(scatter: Scatter, indices: Array) -> None:
    indices, length, axis = np.atleast_1d(indices), scatter.lanes.length, scatter.axis
    if indices.size and not 0 <= indices.min() <= indices.max() < length:
        at = _first((indices < 0) | (indices >= length))
        detail = f"indices{at} is {indices[*at]}; on axis {axis} it must be from 0 to {length - 1}"
        raise InvalidArgumentError(detail, "indices")
    ordered = np.sort(indices, axis)
    if (repeats := np.diff(ordered, axis=axis) == 0).any():
        at = _first(repeats)
        lane = ", ".join(":" if n == axis else str(place) for n, place in enumerate(at))
        detail = f"indices[{lane}] holds {ordered[*at]} twice; a lane's indices must differ"
        raise InvalidArgumentError(detail, "indices")


def _first(mask: Array) -> list[int]:
    return [int(place) for place in np.unravel_index(mask.argmax(), mask.shape)]
