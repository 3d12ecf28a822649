"""Products of matrices."""

import math

from gradserve_core.dtypes import TensorType
from gradserve_core.ir import Example, Primitive, Value
from gradserve_core.primitives.elementwise_rules import broadcast_shapes
from gradserve_core.primitives.rules import complexes, floats
from gradserve_core.primitives.shape import padded, reshape, transpose

# BLAS does this many float32 multiply-adds in the time of one elementwise addition.
FUSED_PER_UNIT = 16


def matmul(x: Value, y: Value) -> Value:
    """Multiplies stacks of matrices, which broadcast.

    A stack axis that only x has becomes more rows, and one that only y has becomes more columns.
    So neither is copied along the other's axes, and no gradient has to be summed over them.
    """
    stack = broadcast_shapes(x.shape[:-2], y.shape[:-2])
    rank, (m, k), n = len(stack), x.shape[-2:], y.shape[-1]
    x, y = (reshape(each, padded(each.shape, rank + 2)) for each in (x, y))
    shared = [axis for axis in range(rank) if x.shape[axis] == y.shape[axis]]
    of_x = [axis for axis in range(rank) if x.shape[axis] != y.shape[axis] == 1]
    of_y = [axis for axis in range(rank) if y.shape[axis] != x.shape[axis] == 1]
    order, sizes = [*shared, *of_x, rank, *of_y, rank + 1], (*stack, m, n)
    count, rows, columns = (math.prod(stack[a] for a in axes) for axes in (shared, of_x, of_y))
    left = reshape(transpose(x, order), (count, rows * m, k))
    right = reshape(transpose(y, order), (count, k, columns * n))
    product = reshape(DOT(left, right), [sizes[axis] for axis in order])
    return transpose(product, [order.index(axis) for axis in range(rank + 2)])


def _transpose_dot(g: Value, is_linear: list[bool], x: Value, y: Value) -> list[Value]:
    if is_linear[0]:
        return [DOT(g, transpose(y, (0, 2, 1)))]
    return [DOT(transpose(x, (0, 2, 1)), g)]


# (stack, m, k) times (stack, k, n).
DOT: Primitive = Primitive(
    name="dot",
    type_rule=lambda x, y: TensorType((*x.shape[:2], y.shape[2]), x.dtype),
    linear=[0, 1],
    transpose=_transpose_dot,
    batch=lambda size, is_batched, x, y: matmul(x, y),
    cost=lambda x, y: x.size * y.shape[2] // FUSED_PER_UNIT,
    examples=[
        Example([floats(2, 3, 4), floats(2, 4, 5)]),
        Example([complexes(1, 7, 4), complexes(1, 4, 1)]),
        Example([floats(1, 2, 0), floats(1, 0, 3)]),
    ],
)
