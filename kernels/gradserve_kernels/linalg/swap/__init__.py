"""Swaps row i of each matrix with row pivots[i], for each i in turn, or in the reverse order.

`pivots` is (count, n) and int64, and `b` and `out` are (count, n, k).
"""

import math
from typing import NamedTuple

from gradserve_core.dtypes import Shape

BAD_PIVOT = "has a pivot that is out of range; pass the pivots that lu_factor gave"
# A part has this many of b's elements, or else one column.
PART_ELEMENTS = 1 << 24


class Swaps(NamedTuple):
    stack: Shape
    n: int
    k: int
    reverse: bool

    @property
    def scratch(self) -> int:
        return 4 * min(math.prod(self.stack), PART_ELEMENTS) + 512
