"""Cumulative sums and products, and linear recurrences. All are formed in float64."""

from typing import Literal, NamedTuple

from gradserve_kernels.runtime.lanes import Lanes


class Scan(NamedTuple):
    """`monoid` is a name in kernel.cu. A recurrence has the inputs `x` and `addend`."""

    monoid: Literal["Sums", "Products", "Recurrence"]
    lanes: Lanes
    exclusive: bool
    reverse: bool
