"""Primitives that give positions by order, along the last axis.

They take int64, float32 or float64. NaN counts as the largest, and of equals the first comes first.
"""

import math

import numpy as np

from gradserve_core.dtypes import TensorType
from gradserve_core.ir import Example, Primitive, Value
from gradserve_core.primitives.index import INDEX
from gradserve_core.primitives.rules import batch_lanes, flat, floats, with_batch
from gradserve_core.primitives.shape import moveaxis, reshape


def _batch_search(
    size: int, is_batched: list[bool], table: Value, values: Value, is_right: bool
) -> Value:
    if is_batched[0]:
        operands = with_batch(size, is_batched, (table, values))
        joined = [reshape(x, (math.prod(x.shape[:2]), x.shape[2])) for x in operands]
        return reshape(SEARCH(*joined, is_right=is_right), operands[1].shape)
    # A shared table is not copied.
    _, batch, k = values.shape
    found = SEARCH(table, reshape(moveaxis(values, 0, 1), (batch, size * k)), is_right=is_right)
    return moveaxis(reshape(found, (batch, size, k)), 1, 0)


# The positions of the k largest or smallest, in order. With all of the smallest it is argsort.
TOP_INDICES = Primitive(
    name="top_indices",
    type_rule=lambda x, k, largest: TensorType((*x.shape[:-1], k), INDEX),
    jvp=flat,
    batch=batch_lanes("top_indices"),
    examples=[
        Example([floats(2, 5)], {"k": k, "largest": flag}) for k in (3, 5) for flag in (False, True)
    ],
)
# Where each value of a matrix would go in the same row of a sorted table.
SEARCH: Primitive = Primitive(
    name="search",
    type_rule=lambda table, values, is_right: TensorType(values.shape, INDEX),
    jvp=flat,
    batch=_batch_search,
    examples=[
        Example([np.array([[-2, -2, 0], [-1, 0, 1]]), TensorType((2, 4), INDEX)], {"is_right": at})
        for at in (False, True)
    ],
)
