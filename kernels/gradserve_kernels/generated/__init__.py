"""Runs the kernels that the compiler has generated for a region.

Such a kernel takes one array of 64-bit words: the first tile of rows, the one past the last, the
address of its partial totals, the addresses of its inputs and outputs, and its literals. Each block
writes one row of partial totals, and those are then combined in a fixed order.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from gradserve_core.dtypes import DType, kind_of, tangent_dtype

PARTIALS, FIRST_BUFFER = 2, 3
# A GPU's kernel may have 4 KiB of arguments.
MOST_WORDS = 500
ENTRY, FINISH = "rows", "finish"


class Total(NamedTuple):
    """An output that combines all rows by `op`, which is Sum, Max or Min.

    It has `size` places in a row of partial totals, from `start` on. A mean has a `divisor`.
    """

    output: int
    op: str
    dtype: DType
    start: int
    size: int
    divisor: int

    @property
    def wide_dtype(self) -> DType:
        return np.dtype("f8" if kind_of(self.dtype) == "f" else "i8")


@dataclass(frozen=True, eq=False)
class Generated:
    """A kernel in machine code. Its tensors are passed as `in0`, `in1`, ... and `out0`, ...

    `literals` has the slot and the dtype of each. `work` is for all `tiles` together.
    """

    binary: bytes
    inputs: int
    outputs: int
    literals: tuple[tuple[int, DType], ...]
    totals: tuple[Total, ...]
    tiles: int
    threads: int
    most_blocks: int
    work: int

    @property
    def width(self) -> int:
        """The length of a row of partial totals."""
        return sum(each.size for each in self.totals)

    @property
    def scratch(self) -> int:
        return 8 * self.width * (self.most_blocks + 2)

    @property
    def parameters(self) -> list[str]:
        return [f"in{n}" for n in range(self.inputs)] + [f"out{n}" for n in range(self.outputs)]

    def literal_words(self, numbers: Sequence[float]) -> list[int]:
        """Each is rounded to its dtype, and then held as an int64, a float32 or a float64."""
        words = []
        for number, (_, dtype) in zip(numbers, self.literals, strict=True):
            with np.errstate(over="ignore"):
                held = np.array(number, dtype).astype(tangent_dtype(dtype))
            words.append(int(held.view(f"i{held.itemsize}") if held.dtype.kind == "f" else held))
        return words
