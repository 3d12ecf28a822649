"""The in-process functions. Each checks its arguments as the service does, then runs the job."""

from typing import Any

import numpy as np

from gradserve_core.operands import as_arrays
from gradserve_kernels.devices import device_of, is_cupy
from gradserve_kernels.job import Array, Job
from gradserve_kernels.ops.cumprod import cumprod


def cumprod_grad(
    x: Array,
    out_grad: Array,
    *,
    axis: int | None = None,
    dim: int | None = None,
    exclusive: bool = False,
    reverse: bool = False,
) -> Array:
    """The gradient of `cumprod(x, axis)`. Give `axis` or its synonym `dim`.

    `exclusive` leaves each element out of its own product; `reverse` multiplies from the far end.
    """
    tensors = _tensors(x=x, out_grad=out_grad)
    return _x_grad(cumprod(**tensors, axis=axis, dim=dim, exclusive=exclusive, reverse=reverse))


def _tensors(**operands: object) -> dict[str, Any]:
    return as_arrays(operands, lambda value: value if is_cupy(value) else np.asarray(value))


def _x_grad(job: Job) -> Array:
    return device_of(job.inputs).run(job)["x_grad"]
