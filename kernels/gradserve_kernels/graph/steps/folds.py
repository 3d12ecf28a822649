"""Sums, products and extremes as nodes, for steps to build on. Reduced axes stay, as ones."""

import math
from collections.abc import Sequence

import numpy as np

from gradserve_core.dtypes import Shape, TensorType, promote
from gradserve_kernels.elementwise import partial_sums
from gradserve_kernels.graph.nodes import (
    Node,
    PartialSums,
    Pointwise,
    cast,
    forward_call,
    full,
    reshape,
)
from gradserve_kernels.graph.steps.rules import widened
from gradserve_kernels.reduce import forward as fold
from gradserve_kernels.reduce.forward import Fold, Rule


def kept_shape(shape: Shape, axes: Sequence[int]) -> Shape:
    return tuple(1 if axis in axes else size for axis, size in enumerate(shape))


def total(x: Node, axes: Sequence[int]) -> Node:
    shape = kept_shape(x.shape, axes)
    if isinstance(x, Pointwise) and math.prod(shape) == 1 < x.size:
        # Summed as it is computed, so that it is never stored.
        wide = promote(x.dtype, np.dtype("i8" if x.dtype.kind == "i" else "f8"))
        sums = PartialSums((partial_sums(x.size),), wide, [x])
        return reshape(cast(_folded("SumFold", sums, [0], 0), x.dtype), shape)
    return _folded("SumFold", x, axes, 0)


def product(x: Node, axes: Sequence[int]) -> Node:
    return cast(_folded("ProdFold", widened(x), axes, 1), x.dtype)


def greatest(x: Node, axes: Sequence[int]) -> Node:
    """-inf for an empty lane, which must therefore be of floats."""
    return cast(_folded("MaxFold", widened(x), axes, -math.inf), x.dtype)


def least(x: Node, axes: Sequence[int]) -> Node:
    return cast(_mirrored(greatest(_mirrored(widened(x)), axes)), x.dtype)


def _mirrored(x: Node) -> Node:
    # The lowest integer has no negative.
    return -x - 1 if x.dtype.kind == "i" else -x


def _folded(rule: Rule, x: Node, axes: Sequence[int], identity: float) -> Node:
    out = TensorType(kept_shape(x.shape, axes), x.dtype)
    if out.shape == x.shape:
        return x
    if not x.size:
        return full(*out, identity if out.size else 0)
    return forward_call(fold, Fold(rule, x.shape, tuple(axes)), {"x": x}, out)
