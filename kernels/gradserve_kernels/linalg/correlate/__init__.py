"""Correlates each row of x with that row of y, in int64, float64 or complex128."""

from typing import NamedTuple

from gradserve_kernels.runtime.lanes import ceil_div

# With fewer sums than this, a GPU cuts each into pieces, so that it has enough threads.
ENOUGH_THREADS = 1 << 17
LEAST_PIECE, MOST_PIECES = 256, 4096


class Correlation(NamedTuple):
    """out[row, i] is the sum of x[row, i + j + offset] * y[row, j], where both exist."""

    rows: int
    x_length: int
    y_length: int
    offset: int
    length: int

    @property
    def pieces(self) -> int:
        spare = ENOUGH_THREADS // max(1, self.rows * self.length)
        return max(1, min(spare, ceil_div(self.y_length, LEAST_PIECE), MOST_PIECES))

    @property
    def scratch(self) -> int:
        return 512 + self.rows * self.length * self.pieces * 16 if self.pieces > 1 else 0

    @property
    def work(self) -> int:
        """Each element of the two shortest of the three meets half of the other at least."""
        shortest, middle, longest = sorted((self.x_length, self.y_length, self.length))
        return self.rows * max(shortest * middle // 8, longest)
