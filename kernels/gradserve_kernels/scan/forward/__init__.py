"""Computes cumulative sums, products and maxima, and linear recurrences. Floats go in float64."""

from typing import Literal, NamedTuple

from gradserve_kernels.runtime.lanes import Lanes


class Scan(NamedTuple):
    """Describes a scan. `monoid` is a name in kernel.cu; a recurrence takes `x` and `addend`."""

    monoid: Literal["Sums", "Products", "Maxima", "Recurrence"]
    lanes: Lanes
    exclusive: bool
    reverse: bool
