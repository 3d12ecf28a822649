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
    (x, x_is_flipped), (y, y_is_flipped) = _as_stored(x), _as_stored(y)
    product, out = matmul.Product(count, m, k, n, x.dtype), TensorType((count, m, n), x.dtype)
    spec = matmul.Multiplication(product, (x_is_flipped, y_is_flipped))
    return run_kernel(matmul, spec, {"x": x, "y": y}, out, product.scratch, product.work)


def _as_stored(x: Node) -> tuple[Node, bool]:
    """The factor's transpose and True, if that spares a copy."""
    if nodes.is_dense(x) or not nodes.is_dense(flipped := nodes.transpose(x, (0, 2, 1))):
        return x, False
    return flipped, True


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
