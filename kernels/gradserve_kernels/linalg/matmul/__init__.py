"""Multiplies stacks of matrices by BLAS. No call can be stopped, so long ones go in blocks."""

import itertools
from collections.abc import Iterator
from typing import NamedTuple

from gradserve_core.dtypes import DType
from gradserve_core.primitives.linalg import FUSED_PER_UNIT
from gradserve_kernels.runtime.cuda.launch import SLICE_WORK
from gradserve_kernels.runtime.job import Array
from gradserve_kernels.runtime.lanes import ceil_div

# Each matrix of a stack costs at least this much work, however small it is.
WORK_PER_MATRIX = 16
# CuPy copies a block that is not contiguous, and no such copy is to be larger than this.
MOST_BLOCK_BYTES = 256 * 2**20

Index = tuple[slice, slice, slice]


class Product(NamedTuple):
    """Describes the product of (stack, m, k) and (stack, k, n), where k is above 0."""

    stack: int
    m: int
    k: int
    n: int
    dtype: DType

    @property
    def nbytes(self) -> int:
        """Returns the bytes of both factors and the result together."""
        stack, m, k, n, dtype = self
        return stack * (m * k + k * n + m * n) * dtype.itemsize

    @property
    def work(self) -> int:
        stack, m, k, n, dtype = self
        fused = stack * m * k * n * dtype.itemsize // 4 * (2 if dtype.kind == "c" else 1)
        return max(fused // FUSED_PER_UNIT, self.nbytes // 4, stack * WORK_PER_MATRIX)

    @property
    def scratch(self) -> int:
        """Returns the scratch bytes for a block's result, and for any copies of its factors."""
        stack, m, k, n, dtype = block = self.block(SLICE_WORK)
        return stack * m * n * dtype.itemsize if (k, n) == (self.k, self.n) else block.nbytes

    def block(self, most_work: int) -> "Product":
        """Halves the stack, and then the longest side, until a block has no more work than that."""
        block = self
        while block.work > most_work or (
            (block.k, block.n) != (self.k, self.n) and block.nbytes > MOST_BLOCK_BYTES
        ):
            stack, *sides, dtype = block
            if stack == 1:
                longest = sides.index(max(sides))
                sides[longest] = ceil_div(sides[longest], 2)
            block = Product(ceil_div(stack, 2), sides[0], sides[1], sides[2], dtype)
        return block

    def blocks(self, most_work: int) -> Iterator[tuple[Index, Index, Index, bool]]:
        """Yields each block's index in x, y and the result, and whether it adds to earlier ones."""
        cuts = (
            [slice(first, first + step) for first in range(0, length, step)]
            for length, step in zip(self[:4], self.block(most_work)[:4], strict=True)
        )
        for stack, m, k, n in itertools.product(*cuts):
            yield (stack, m, k), (stack, k, n), (stack, m, n), k.start > 0


class Multiplication(NamedTuple):
    """A factor that `is_flipped` is given with its last two axes swapped, which BLAS allows."""

    product: Product
    is_flipped: tuple[bool, bool]

    def factors(self, x: Array, y: Array) -> list[Array]:
        pairs = zip((x, y), self.is_flipped, strict=True)
        return [each.swapaxes(1, 2) if flag else each for each, flag in pairs]
