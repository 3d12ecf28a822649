"""Defines the op for the gradient of top-k, which is a scatter."""

from collections.abc import Sequence
from typing import NamedTuple

from gradserve_core.checks import (
    check_axis,
    check_dtypes,
    check_flag,
    check_integer,
    check_result_shape,
    check_x_shape,
    wrong,
)
from gradserve_core.dtypes import FLOATS, INTEGERS, Tensor, TensorType, unsupported_dtype
from gradserve_core.errors import InvalidArgumentError
from gradserve_kernels.runtime.job import Job, Op
from gradserve_kernels.runtime.lanes import Lanes


class Scatter(NamedTuple):
    lanes: Lanes
    k: int
    axis: int


def topk(
    indices: Tensor,
    out_grad: Tensor,
    x_shape: Sequence[int] | None = None,
    x: Tensor | None = None,
    axis: int = -1,
    k: int | None = None,
    largest: bool = True,
    sorted: bool = True,
    out: Tensor | None = None,
) -> Job:
    """The gradient of top-k: `out_grad` at `indices` along `axis`, and 0 elsewhere.

    It needs only `x_shape`, though `x` will do. `k`, if given, must agree with `indices`. `largest`
    and `sorted` change nothing.
    """
    dtype, shape = check_dtypes(x, out_grad, FLOATS + INTEGERS), check_x_shape(x_shape, x)
    if indices.dtype not in INTEGERS:
        raise unsupported_dtype("indices", indices.dtype.name, INTEGERS)
    check_flag("largest", largest)
    check_flag("sorted", sorted)
    axis = check_axis("axis", axis, len(shape))
    lanes, full, picked = Lanes.along(shape, axis), shape or (1,), indices.shape or (1,)
    fits = len(picked) == len(full) and picked[axis] <= lanes.length
    if not fits or (*picked[:axis], lanes.length, *picked[axis + 1 :]) != full:
        wanted = f"x's, {list(shape)}, but as long or shorter on axis {axis}"
        detail = f"indices has shape {list(indices.shape)}; it must be {wanted}"
        raise InvalidArgumentError(detail, "indices")
    if k is not None and check_integer("k", k) != picked[axis]:
        raise wrong("k", f"{picked[axis]}, the length of indices on axis {axis}", k)
    check_result_shape("out_grad", out_grad, indices.shape)
    check_result_shape("out", out, indices.shape)
    inputs = {"indices": indices, "out_grad": out_grad}
    return Job(
        __name__, Scatter(lanes, picked[axis], axis), inputs, {"x_grad": TensorType(shape, dtype)}
    )


OPS = (
    Op("topk", topk, FLOATS + INTEGERS, {"indices": [3, 1], "out_grad": [10, 20], "x_shape": [5]}),
)
