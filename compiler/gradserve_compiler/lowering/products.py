"""Lowers matrix products and correlations to their kernels."""

from collections.abc import Callable
from typing import Any

import numpy as np

from gradserve_compiler.lowering import nodes
from gradserve_compiler.lowering.folds import total
from gradserve_compiler.lowering.nodes import Fill, Node, Pointwise, cast, reshape, run_kernel
from gradserve_core.dtypes import TensorType
from gradserve_core.ir import Primitive
from gradserve_core.primitives import convolution, linalg
from gradserve_kernels.linalg import correlate, matmul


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


def _correlate(x: Node, y: Node, offset: int, length: int) -> Node:
    """The sums of narrow floats are made in float64."""
    dtype = x.dtype if x.dtype.kind == "i" else np.promote_types(x.dtype, "f8")
    out = TensorType((*x.shape[:-1], length), dtype)
    if not (x.size and y.size):
        return Fill(out.shape, x.dtype, (), 0)
    spec = correlate.Correlation(x.size // x.shape[-1], x.shape[-1], y.shape[-1], offset, length)
    inputs = {"x": cast(x, out.dtype), "y": cast(y, out.dtype)}
    return cast(run_kernel(correlate, spec, inputs, out, spec.scratch, spec.work), x.dtype)


LOWERINGS: dict[Primitive, Callable[..., Any]] = {
    linalg.DOT: dot,
    convolution.CORRELATE: _correlate,
}
