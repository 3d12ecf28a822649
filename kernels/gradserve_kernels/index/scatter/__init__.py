"""Combines values into the rows of a table: `out[o, b, indices[b, j]] += x[o, b, j]`.

x has the shape (outer, batch, k, inner). The indices are int64, and in range. Floats are added in
float64, in an order that the shapes and the indices fix. Complex numbers can be added and put.
"""

from typing import Literal, NamedTuple, TypeAlias

from gradserve_core.dtypes import Tensor

# "put" is for indices that do not repeat, or that bring equal values when they do. A row that gets
# no value is 0, or for "max" the lowest number of its dtype. NaN is the greatest for "max".
Op: TypeAlias = Literal["add", "max", "put"]


class Sizes(NamedTuple):
    """A slab is one table. `inner` counts a complex number as two."""

    slabs: int
    batch: int
    k: int
    rows: int
    inner: int

    @classmethod
    def of(cls, x: Tensor, out: Tensor) -> "Sizes":
        outer, batch, k, inner = x.shape
        return cls(outer * batch, batch, k, out.shape[2], inner * (1 + (x.dtype.kind == "c")))

    @property
    def cells(self) -> int:
        return self.slabs * self.rows * self.inner
