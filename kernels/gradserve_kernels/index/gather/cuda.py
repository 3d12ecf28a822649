"""Launches the gather."""

import math

from gradserve_kernels.index.gather.plan import KERNELS
from gradserve_kernels.runtime.cuda.grid import divisor
from gradserve_kernels.runtime.cuda.launch import VECTOR_BYTES, int64_struct
from gradserve_kernels.runtime.cuda.slices import start_threads
from gradserve_kernels.runtime.job import Array

# A read from a random place takes about this long, in the units of `Job.work`.
WORK_PER_READ = 32


def run(spec: None, x: Array, indices: Array, out: Array) -> None:
    _, batch, rows, inner = x.shape
    # A row is moved in the largest units that divide it and its addresses.
    unit = math.gcd(VECTOR_BYTES, inner * x.itemsize, x.data.ptr, out.data.ptr)
    sizes = (inner * x.itemsize // unit, indices.shape[1], batch)
    picks = int64_struct(rows, *(field for size in sizes for field in divisor(size)))
    start_threads(KERNELS[unit], out.nbytes // unit, WORK_PER_READ, x, indices, out, picks)
