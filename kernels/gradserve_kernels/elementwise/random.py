"""Makes the random primitives' bits in one compiled loop, where NumPy needs a hundred passes."""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
from numba.extending import register_jitable

from gradserve_core.primitives.elementwise_random import (
    WORD,
    fraction,
    philox,
    random_normal,
    random_uniform,
)
from gradserve_kernels.runtime.compiling import compiling
from gradserve_kernels.runtime.cpu.threads import kernel
from gradserve_kernels.runtime.job import Array

register_jitable(philox)
register_jitable(fraction)


@kernel
def _fill(stream: int, rows: Array) -> None:
    """The rows are the key's halves and the place. The first two become the two fractions."""
    for at in range(rows.shape[1]):
        low, high, place = _whole(rows[0, at]), _whole(rows[1, at]), _whole(rows[2, at])
        a, b, c, d = philox((place & WORD, place >> 32, stream, 0), (low, high))
        rows[0, at], rows[1, at] = fraction(a, b), fraction(c, d)


@kernel
def _whole(x: float) -> int:
    return int(min(x, 2.0**53)) if x > 0 else 0


def _fractions(stream: int, *operands: Array) -> tuple[Array, Array]:
    rows = np.array(np.broadcast_arrays(*operands), np.float64, order="C")
    with compiling(_fill):
        _fill(stream, rows.reshape(3, -1))
    return rows[0], rows[1]


# These stand in for the functions in the primitives' records.
FUNCTIONS: dict[str, Callable[..., Any]] = {
    each.name: partial(each.function, draw=_fractions) for each in (random_uniform, random_normal)
}
