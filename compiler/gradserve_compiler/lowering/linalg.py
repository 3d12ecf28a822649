"""Lowers matrix products to their kernels."""

from collections.abc import Callable
from typing import Any

from gradserve_compiler.lowering import nodes
from gradserve_compiler.lowering.folds import total
from gradserve_compiler.lowering.nodes import Fill, Node, Pointwise, reshape, run_kernel
from gradserve_core.dtypes import TensorType
from gradserve_core.ir import Primitive
from gradserve_core.primitives import linalg
from gradserve_kernels.linalg import matmul


def dot(x: Node, y: Node) -> Node:
    (count, m, k), n = x.shape, y.shape[2]
    if k == 0:
        return Fill((count, m, n), x.dtype, (), 0)
    if x.dtype.kind == "i":
        # BLAS has no integers.
        factors = [reshape(x, (count, m, k, 1)), reshape(y, (count, 1, k, n))]
        products = Pointwise((count, m, k, n), x.dtype, factors, "multiply")
        return reshape(total(products, (2,)), (count, m, n))
    flipped = [nodes.transpose(each, (0, 2, 1)) for each in (y, x)]
    # BLAS gets C-ordered factors. (y.T @ x.T).T may have far less to copy than x @ y.
    if _copied(flipped) + count * m * n < _copied([x, y]):
        return nodes.transpose(dot(*flipped), (0, 2, 1))
    product, out = matmul.Product(count, m, k, n, x.dtype), TensorType((count, m, n), x.dtype)
    return run_kernel(matmul, product, {"x": x, "y": y}, out, product.scratch, product.work)


def _copied(factors: list[Node]) -> int:
    return sum(each.size for each in factors if not nodes.is_dense(each))


LOWERINGS: dict[Primitive, Callable[..., Any]] = {
    linalg.DOT: dot,
}
