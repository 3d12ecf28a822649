"""Every op. The service derives its routes and its spec from this list."""

from gradserve_kernels.index import set_value_backward as set_value
from gradserve_kernels.index import topk_backward as topk
from gradserve_kernels.reduce import backward as reduce
from gradserve_kernels.scan import backward as cumprod

FAMILIES = (cumprod, reduce, topk, set_value)
OPS = tuple(op for family in FAMILIES for op in family.OPS)
