"""Defines the op for the gradient of a cumulative product."""

from typing import NamedTuple

from gradserve_core.checks import check_dtypes, check_flag, check_result_shape, one_axis
from gradserve_core.dtypes import DTYPES, Tensor, TensorType
from gradserve_kernels.runtime.job import Job, Op
from gradserve_kernels.runtime.lanes import Lanes


class CumprodGrad(NamedTuple):
    """Describes the cumulative product whose gradient a job computes."""

    lanes: Lanes
    exclusive: bool
    reverse: bool


def cumprod(
    x: Tensor,
    out_grad: Tensor,
    axis: int | None = None,
    dim: int | None = None,
    exclusive: bool = False,
    reverse: bool = False,
    out: Tensor | None = None,
) -> Job:
    """The gradient of a cumulative product along `axis`, which is required (`dim` is a synonym).

    `exclusive` leaves each element out of its own product; `reverse` multiplies from the far end.
    """
    dtype = check_dtypes(x, out_grad, DTYPES)
    check_result_shape("out_grad", out_grad, x.shape)
    check_result_shape("out", out, x.shape)
    lanes = Lanes.along(x.shape, one_axis(axis, dim, len(x.shape)))
    scan = CumprodGrad(lanes, check_flag("exclusive", exclusive), check_flag("reverse", reverse))
    return Job(
        __name__, scan, {"x": x, "out_grad": out_grad}, {"x_grad": TensorType(x.shape, dtype)}
    )


OPS = (Op("cumprod", cumprod, DTYPES, {"x": [3, 0, 5, 2], "out_grad": [1, 1, 1, 1], "axis": 0}),)
