"""NumPy's matmul as a step."""

import math

from gradserve_core.dtypes import TensorType
from gradserve_core.errors import InvalidArgumentError
from gradserve_kernels.graph.nodes import (
    Node,
    broadcast,
    conjugate,
    forward_call,
    full,
    reshape,
    transpose,
)
from gradserve_kernels.graph.steps.folds import total
from gradserve_kernels.graph.steps.rules import Result, check_broadcast, in_dtype, promoted, widened
from gradserve_kernels.linalg import matmul as blas


def matmul(x: Node, y: Node) -> Result:
    if not (x.shape and y.shape) or x.shape[-1] != y.shape[-2:][0]:
        raise InvalidArgumentError(f"shapes {list(x.shape)} and {list(y.shape)} do not multiply")
    x, y = promoted(x, y)
    stack = check_broadcast(x.shape[:-2], y.shape[:-2])
    shape = (*stack, *x.shape[-2:-1], *y.shape[-1:][: len(y.shape) - 1])
    right = reshape(y, (*y.shape, 1)) if len(y.shape) == 1 else y
    # Times one matrix, a stack is just more rows, and y's gradient needs no sum over it.
    is_rows = len(x.shape) == 1 or len(right.shape) == 2
    left = reshape(x, (math.prod(x.shape[:-1]), x.shape[-1])) if is_rows else x
    out = _product(left, right)

    def to_x(g: Node) -> Node:
        grad = _product(reshape(g, out.shape), _adjoint(right))
        return reshape(grad, x.shape) if len(right.shape) == 2 else grad

    def to_y(g: Node) -> Node:
        grad = _product(_adjoint(left), reshape(g, out.shape))
        return reshape(grad, y.shape) if len(right.shape) == 2 else grad

    return Result(reshape(in_dtype(out, x.dtype), shape), {"x": to_x, "y": to_y})


def _adjoint(x: Node) -> Node:
    rank = len(x.shape)
    return conjugate(transpose(x, (*range(rank - 2), rank - 1, rank - 2)))


def _product(x: Node, y: Node) -> Node:
    """Of stacks of matrices, widened."""
    x, y, stack = widened(x), widened(y), check_broadcast(x.shape[:-2], y.shape[:-2])
    (m, k), n, count = x.shape[-2:], y.shape[-1], math.prod(stack)
    if k == 0:
        return full((*stack, m, n), x.dtype, 0)
    x = reshape(broadcast(x, (*stack, m, k)), (count, m, k))
    y = reshape(broadcast(y, (*stack, k, n)), (count, k, n))
    if x.dtype.kind == "i":
        # BLAS has no integers.
        out = total(reshape(x, (count, m, k, 1)) * reshape(y, (count, 1, k, n)), [2])
    else:
        product, outline = blas.Product(count, m, k, n, x.dtype), TensorType((count, m, n), x.dtype)
        out = forward_call(blas, product, {"x": x, "y": y}, outline, product.scratch, product.work)
    return reshape(out, (*stack, m, n))
