"""Computes a fold: the sum, product or maximum of each lane.

Sums and products of floats are formed in float64. runtime/lanes.py defines the term lane.
"""

from typing import Literal, NamedTuple, TypeAlias

import numpy as np

from gradserve_core.dtypes import COMPLEX, DTYPES, DType, Shape

Rule: TypeAlias = Literal["SumFold", "ProdFold", "MaxFold"]

_WIDE_REALS = (np.dtype("f4"), np.dtype("f8"), np.dtype("i8"))
# The keys are names in kernel.cu. Callers widen the other dtypes, which keeps the kernels few.
RULES: dict[Rule, tuple[DType, ...]] = {
    "SumFold": DTYPES,
    "ProdFold": _WIDE_REALS + COMPLEX,
    "MaxFold": _WIDE_REALS,
}


class Fold(NamedTuple):
    """Describes a reduction of `shape` over `axes`, in which no lane is empty.

    A sum of floats is multiplied by `scale` before it is rounded.
    """

    rule: Rule
    shape: Shape
    axes: tuple[int, ...]
    scale: float = 1.0
