"""Launches the gather."""

from gradserve_kernels.index.gather.plan import kernels_for
from gradserve_kernels.runtime.cuda.grid import Grid
from gradserve_kernels.runtime.cuda.runtime import start
from gradserve_kernels.runtime.job import Array
from gradserve_kernels.runtime.lanes import Axis


def run(spec: None, x: Array, indices: Array, out: Array) -> None:
    launch = Grid([Axis(out.size, 1)]).launch(next(kernels_for(x.dtype)))
    start(launch, x, indices, out, out.size, x.shape[1], out.shape[1])
