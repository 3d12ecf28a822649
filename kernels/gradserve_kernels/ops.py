"""Lists every op. The service derives its routes and its OpenAPI spec from this list."""

from gradserve_kernels.index import set_value_backward, topk_backward
from gradserve_kernels.reduce import backward as reduce_backward
from gradserve_kernels.scan import backward as scan_backward

FAMILIES = (scan_backward, reduce_backward, topk_backward, set_value_backward)
OPS = tuple(op for family in FAMILIES for op in family.OPS)
