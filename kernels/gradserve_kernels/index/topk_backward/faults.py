"""Builds the error for a bad index that either back end has found."""

import numpy as np

from gradserve_core.dtypes import Shape
from gradserve_core.errors import InvalidArgumentError
from gradserve_kernels.index.topk_backward import Scatter


def bad_index(scatter: Scatter, shape: Shape, entry: int, index: int) -> InvalidArgumentError:
    """Returns the error for `index`, which is out of range or else repeated in its lane.

    `entry` is its position among the indices, counted in C order.
    """
    at = [int(place) for place in np.unravel_index(entry, shape or (1,))]
    length, axis = scatter.lanes.length, scatter.axis
    if 0 <= index < length:
        lane = ", ".join(":" if n == axis else str(place) for n, place in enumerate(at))
        detail = f"indices[{lane}] holds {index} twice; a lane's indices must differ"
    else:
        detail = f"indices{at} is {index}; on axis {axis} it must be from 0 to {length - 1}"
    return InvalidArgumentError(detail, "indices")
