"""Factorises stacks of matrices, in float64 or complex128.

Every matrix lies column by column, as in LAPACK. So `a` has the shape (count, n, m), and holds the
transposes. The outputs are, by method:

- cholesky: `lower`, from the lower triangle
- lu: `lu`, and `pivots`, which are int32 and count from 0
- qr: `q` and `r`, where m is n or more
- eigh: `values`, which ascend, and `vectors`, of a finite Hermitian matrix
- svd: `u`, `values`, which descend, and `vh`, of a finite square matrix
"""

import math
from typing import NamedTuple

from gradserve_core.dtypes import DType, Shape
from gradserve_core.primitives.linalg import FUSED_PER_UNIT

NOT_POSITIVE = "is not positive definite, or has an element that is not finite"
NOT_CONVERGED = "could not be factorised, since the iteration did not converge"
# A part of the stack has about this many multiply-adds. A matrix counts as LEAST_STEPS or more.
PART_STEPS, LEAST_STEPS = 1 << 24, 64
# One GPU thread does about this many in the time of a library's call, and never gets more than the
# second number.
STEPS_PER_CALL, MOST_THREAD_STEPS = 8**3, 32**3
# Fewer threads than this take as long, so a part of small matrices has at least so many.
LEAST_THREADS = 8192
# This covers what LAPACK and cuSOLVER want however small the matrix is, in bytes.
LIBRARY_BYTES = 32 * 2**20
# By method: how many times m * n * n the multiply-adds are, at the least.
_EFFORT = {"cholesky": 1 / 6, "lu": 1 / 3, "qr": 1, "eigh": 1, "svd": 2}


class Factoring(NamedTuple):
    method: str
    stack: Shape
    m: int
    n: int
    dtype: DType

    @property
    def matrices(self) -> int:
        return math.prod(self.stack)

    @property
    def steps(self) -> int:
        return self.m * self.n * self.n

    @property
    def is_small(self) -> bool:
        """Whether a GPU does better with a thread for each matrix than with a call for each."""
        return self.steps <= min(STEPS_PER_CALL * self.matrices, MOST_THREAD_STEPS)

    @property
    def part(self) -> int:
        """How many matrices a GPU takes at once."""
        least = LEAST_THREADS if self.is_small else 1
        return min(self.matrices, max(least, PART_STEPS // max(self.steps, LEAST_STEPS)))

    @property
    def work(self) -> int:
        fused = self.steps * _EFFORT[self.method] * self.dtype.itemsize / 4
        return self.matrices * max(int(fused / FUSED_PER_UNIT), self.m * self.n)

    @property
    def scratch(self) -> int:
        """A library says what it needs only on its device, so this is an upper bound."""
        _, _, m, n, dtype = self
        own = self.part * ((m + 2) * n * dtype.itemsize + 4) + 4096
        copies = 6 if self.method in ("eigh", "svd") else 2
        library = (copies * m * n + 64 * m + 1024 * n) * dtype.itemsize + LIBRARY_BYTES
        return own if self.is_small else own + library
