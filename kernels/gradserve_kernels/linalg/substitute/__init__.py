"""Solves triangular systems. `a` is (count, n, n), and `b` and `out` are (count, n, k)."""

import math
from typing import NamedTuple

from gradserve_core.dtypes import Shape
from gradserve_core.primitives.linalg import FUSED_PER_UNIT

SINGULAR = "is singular; np.linalg.lstsq and np.linalg.pinv take such a matrix"
# The diagonals of this many matrices are checked at once.
CHECKED_AT_ONCE = 1 << 20


class System(NamedTuple):
    """With `unit` the diagonal counts as ones. With `checks` a 0 on it is an error."""

    stack: Shape
    n: int
    k: int
    lower: bool
    unit: bool
    transposed: bool
    checks: bool

    @property
    def matrices(self) -> int:
        return math.prod(self.stack)

    @property
    def scratch(self) -> int:
        return 4 * min(self.matrices, CHECKED_AT_ONCE) + 512

    @property
    def work(self) -> int:
        return self.matrices * self.n * max(self.n * self.k // FUSED_PER_UNIT, self.n + self.k)
