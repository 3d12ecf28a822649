"""Cumulative sums and products, formed in float64."""

from typing import Literal, NamedTuple

from gradserve_kernels.runtime.lanes import Lanes


class Scan(NamedTuple):
    """`monoid` is a name in kernel.cu."""

    monoid: Literal["Sums", "Products"]
    lanes: Lanes
    exclusive: bool
    reverse: bool
