"""topk's gradient on the CPU."""

import numpy as np

from gradserve_kernels.cpu.chunks import fill
from gradserve_kernels.cpu.threads import in_parallel
from gradserve_kernels.job import Array
from gradserve_kernels.ops.topk import Scatter
from gradserve_kernels.ops.topk.faults import check_indices


def run(scatter: Scatter, indices: Array, out_grad: Array, x_grad: Array) -> None:
    check_indices(scatter, indices)
    fill(x_grad, np.zeros((), x_grad.dtype))
    lanes = scatter.lanes
    target = x_grad.reshape(lanes)
    places, values = (a.reshape(lanes._replace(length=scatter.k)) for a in (indices, out_grad))

    def put(first: int, last: int) -> None:
        np.put_along_axis(target[first:last], places[first:last], values[first:last], 1)

    in_parallel(put, lanes.slabs, indices.size)
