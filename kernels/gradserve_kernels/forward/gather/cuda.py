"""Launches the gather."""

from gradserve_kernels.cuda.grid import Grid
from gradserve_kernels.cuda.runtime import start
from gradserve_kernels.forward.gather.plan import kernels_for
from gradserve_kernels.job import Array
from gradserve_kernels.lanes import Axis


def run(spec: None, x: Array, indices: Array, out: Array) -> None:
    launch = Grid([Axis(out.size, 1)]).launch(next(kernels_for(x.dtype)))
    start(launch, x, indices, out, out.size, x.shape[1], out.shape[1])
