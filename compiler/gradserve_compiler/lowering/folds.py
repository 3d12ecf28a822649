"""Lowers sums, means, products and extremes to the kernels that fold lanes."""

import math
from typing import Any

import numpy as np

from gradserve_compiler.lowering.nodes import (
    Fill,
    Node,
    PartialSums,
    Pointwise,
    binary,
    cast,
    reshape,
    run_kernel,
    unary,
)
from gradserve_core.dtypes import Shape, TensorType, promote, real_dtype, tangent_dtype
from gradserve_core.primitives.reduce import kept_shape, lane_length
from gradserve_kernels.elementwise import partial_sums
from gradserve_kernels.reduce import forward as fold


def total(x: Node, axes: Shape, scale: float = 1.0) -> Node:
    shape = kept_shape(x.shape, axes)
    if isinstance(x, Pointwise) and math.prod(shape) == 1 < x.size:
        # Summed as it is computed, so that it is never stored.
        wide = promote(x.dtype, np.dtype("i8" if x.dtype.kind == "i" else "f8"))
        sums = PartialSums((partial_sums(x.size),), wide, [x])
        return reshape(cast(_folded("SumFold", sums, (0,), 0, scale), x.dtype), shape)
    return _folded("SumFold", x, axes, 0, scale)


def mean(x: Node, axes: Shape) -> Node:
    """A narrow dtype is scaled while its sum is still a float64, in which it cannot overflow."""
    count = lane_length(x.shape, axes)
    if count and real_dtype(x.dtype).itemsize < 8:
        return total(x, axes, 1 / count)
    return binary("divide", total(x, axes), count)


def product(x: Node, axes: Shape) -> Node:
    return cast(_folded("ProdFold", widened(x), axes, 1), x.dtype)


def greatest(x: Node, axes: Shape, **options: Any) -> Node:
    """-inf for an empty lane, which must therefore be of floats."""
    return cast(_folded("MaxFold", widened(x), axes, -math.inf), x.dtype)


def least(x: Node, axes: Shape, **options: Any) -> Node:
    return cast(_mirrored(greatest(_mirrored(widened(x)), axes)), x.dtype)


def widened(x: Node) -> Node:
    """In one of the few dtypes that all kernels have: int64, or a float of 32 bits or more."""
    return cast(x, np.dtype("i8") if x.dtype.kind in "biu" else tangent_dtype(x.dtype))


def _mirrored(x: Node) -> Node:
    # The lowest integer has no negative.
    return (
        binary("subtract", unary("negative", x), 1) if x.dtype.kind == "i" else unary("negative", x)
    )


def _folded(rule: fold.Rule, x: Node, axes: Shape, identity: float, scale: float = 1.0) -> Node:
    out = TensorType(kept_shape(x.shape, axes), x.dtype)
    if out.shape == x.shape:
        return x if scale == 1 else binary("multiply", x, scale)
    if not x.size:
        return Fill(*out, (), identity if out.size else 0)
    return run_kernel(fold, fold.Fold(rule, x.shape, axes, scale), {"x": x}, out)
