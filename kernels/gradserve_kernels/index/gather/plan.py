"""Lists the gather kernels, which only move bits, for the dtypes that rows are sorted in."""

from collections.abc import Iterator
from pathlib import Path

from gradserve_core.dtypes import DType
from gradserve_kernels.runtime.cuda.launch import BITS, Kernel

SOURCE = Path(__file__).with_name("kernel.cu")


def kernels_for(dtype: DType) -> Iterator[Kernel]:
    if dtype.itemsize in (4, 8):
        yield Kernel(SOURCE, f"gather<{BITS[dtype.itemsize]}>")
