"""Lists the gather kernels, which only move bits, by the bytes that a thread moves."""

from collections.abc import Iterator
from pathlib import Path

from gradserve_core.dtypes import DType
from gradserve_kernels.runtime.cuda.launch import BITS, Kernel

SOURCE = Path(__file__).with_name("kernel.cu")
KERNELS = {size: Kernel(SOURCE, f"gather<{name}>") for size, name in {1: "char", **BITS}.items()}


def kernels_for(dtype: DType) -> Iterator[Kernel]:
    yield from KERNELS.values()
