"""Allocates the arrays that a program on the CPU needs only while it runs."""

from contextvars import ContextVar

import numpy as np

from gradserve_core.dtypes import DType, Shape
from gradserve_kernels.runtime.buffers import BufferPool
from gradserve_kernels.runtime.job import Array

# A server's device sets this. Calls in process have no pool, since nothing would ever trim it.
scratch_pool = ContextVar[BufferPool | None]("scratch_pool", default=None)


def empty(shape: Shape, dtype: DType) -> Array:
    return pool.array(shape, dtype) if (pool := scratch_pool.get()) else np.empty(shape, dtype)
