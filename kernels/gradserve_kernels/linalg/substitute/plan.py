"""Chooses between a thread for each column and cuBLAS."""

from collections.abc import Iterator
from pathlib import Path

from gradserve_core.dtypes import DType
from gradserve_kernels.linalg.stacks import DTYPE_NAMES
from gradserve_kernels.linalg.substitute import System
from gradserve_kernels.runtime.cuda.launch import Kernel

SOURCE = Path(__file__).with_name("kernel.cu")


def kernels_for(dtype: DType) -> Iterator[Kernel]:
    if dtype.name in DTYPE_NAMES:
        yield Kernel(SOURCE, f"linalg::find_singular<{dtype.name}>")
        yield Kernel(SOURCE, f"linalg::substitute<{dtype.name}>")


def is_small(spec: System) -> bool:
    return spec.n <= 32 or (spec.n <= 256 and spec.matrices >= 32)
