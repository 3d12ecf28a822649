"""Plans a scan by taking the launches of scan/backward and putting in this family's kernels."""

from collections.abc import Iterator
from functools import lru_cache
from pathlib import Path

import numpy as np

from gradserve_core.dtypes import DType
from gradserve_kernels.runtime.cuda.launch import Kernel, Limits
from gradserve_kernels.scan.backward import plan as backward_plan
from gradserve_kernels.scan.forward import Scan

SOURCE = Path(__file__).with_name("kernel.cu")
# Callers widen the other dtypes, which keeps the kernels few.
RECURRENCE_DTYPES = (np.dtype("f4"), np.dtype("f8"), np.dtype("c16"), np.dtype("i8"))
MAXIMA_DTYPES = (np.dtype("f4"), np.dtype("f8"), np.dtype("i8"))


@lru_cache(maxsize=1024)
def plan(scan: Scan, dtype: DType, limits: Limits) -> backward_plan.Plan:
    """Plans a scan whose buffers start on a vector boundary."""
    theirs = backward_plan.plan(scan.lanes, scan.reverse, dtype, True, limits)
    return theirs._replace(
        launches=tuple(n._replace(kernel=_own(n.kernel, scan.monoid)) for n in theirs.launches),
        join=_own(theirs.join, scan.monoid),
        to_carries=_own(theirs.to_carries, scan.monoid),
        scratch=theirs.scratch if theirs.regime == "spread" else (),
    )


def kernels_for(dtype: DType) -> Iterator[Kernel]:
    """Yields every kernel that `plan` can choose. As in NumPy, int32 is scanned as int64."""
    for kernel in backward_plan.kernels_for(dtype) if dtype != np.int32 else ():
        yield from (_own(kernel, "Sums"), _own(kernel, "Products"))
        if dtype in RECURRENCE_DTYPES:
            yield _own(kernel, "Recurrence")
        if dtype in MAXIMA_DTYPES:
            yield _own(kernel, "Maxima")


def _own(kernel: Kernel, monoid: str) -> Kernel:
    return Kernel(SOURCE, f"{kernel.name.removesuffix('>')}, {monoid}>")
