"""Every op. The service derives its routes and its spec from this list."""

from collections.abc import Sequence
from importlib import import_module

from gradserve_core.dtypes import DTYPES, DType
from gradserve_kernels.cuda.launch import Kernel
from gradserve_kernels.ops import cumprod, reduce, set_value, topk

FAMILIES = (cumprod, reduce, topk, set_value)
OPS = tuple(op for family in FAMILIES for op in family.OPS)


def all_kernels(dtypes: Sequence[DType] = DTYPES) -> set[Kernel]:
    """Every CUDA kernel that a request in these dtypes can need."""
    plans = (import_module(f"{family.__name__}.plan") for family in FAMILIES)
    return {kernel for plan in plans for dtype in dtypes for kernel in plan.kernels_for(dtype)}
