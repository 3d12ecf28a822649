"""The sum, product or maximum of each lane. Sums and products are formed in float64."""

from typing import Literal, NamedTuple, TypeAlias

import numpy as np

from gradserve_core.dtypes import COMPLEX, DTYPES, DType, Shape

Rule: TypeAlias = Literal["SumFold", "ProdFold", "MaxFold"]

_WIDE_REALS = (np.dtype("f4"), np.dtype("f8"), np.dtype("i8"))
# By their names in kernel.cu. Callers widen the other dtypes, which keeps the kernels few.
RULES: dict[Rule, tuple[DType, ...]] = {
    "SumFold": DTYPES,
    "ProdFold": _WIDE_REALS + COMPLEX,
    "MaxFold": _WIDE_REALS,
}


class Fold(NamedTuple):
    """No lane is empty. A sum of floats is multiplied by `scale` before it is rounded."""

    rule: Rule
    shape: Shape
    axes: tuple[int, ...]
    scale: float = 1.0
