"""Launches the kernel that moves memory."""

import math

from gradserve_kernels.runtime.cuda.launch import VECTOR_BYTES
from gradserve_kernels.runtime.cuda.moving.plan import KERNEL
from gradserve_kernels.runtime.cuda.slices import start_threads

ZEROS = 0


def move(target: int, source: int, size: int) -> None:
    """Queues a copy between addresses of the GPU or of pinned memory. The source may be ZEROS."""
    unit = math.gcd(VECTOR_BYTES, target, source, size)
    start_threads(KERNEL, size // unit, unit, target, source, unit)
