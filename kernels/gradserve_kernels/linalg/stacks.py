"""Cuts a stack of matrices into parts that are short enough to run without a checkpoint."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from gradserve_core.dtypes import Shape
from gradserve_core.errors import InvalidArgumentError
from gradserve_kernels.runtime.cuda.launch import Kernel, Launch
from gradserve_kernels.runtime.lanes import ceil_div

# The kernels of this folder compute only in these.
DTYPE_NAMES = ("float64", "complex128")
# A small block spreads a few long threads over more multiprocessors.
BLOCK = 64


def parts(count: int, most: int) -> Iterator[slice]:
    """Each has `most` items or fewer, and one at least."""
    step = max(1, most)
    return (slice(first, min(first + step, count)) for first in range(0, count, step))


def column_parts(count: int, columns: int, most: int) -> Iterator[tuple[slice, slice]]:
    """Yields matrices and columns of them, with `most` columns or fewer in all."""
    for matrices in parts(count, most // columns):
        for some in parts(columns, most):
            yield matrices, some


def launch(kernel: Kernel, threads: int) -> Launch:
    return Launch(kernel, (ceil_div(threads, BLOCK),), (BLOCK,))


def check_faults(is_bad: Any, first: int, stack: Shape, fault: str) -> None:
    """`is_bad` has a host element for each matrix from number `first` of the stack on."""
    if is_bad.any():
        place = [int(n) for n in np.unravel_index(first + np.flatnonzero(is_bad)[0], stack)]
        matrix = f"matrix {place} of the stack" if stack else "the matrix"
        raise InvalidArgumentError(f"{matrix} {fault}")
