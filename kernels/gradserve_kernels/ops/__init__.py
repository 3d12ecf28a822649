"""Every op. The service derives its routes and its spec from this list."""

from gradserve_kernels.ops import cumprod, reduce, set_value, topk

FAMILIES = (cumprod, reduce, topk, set_value)
OPS = tuple(op for family in FAMILIES for op in family.OPS)
