"""Lists the kernels that swap rows."""

from collections.abc import Iterator
from pathlib import Path

from gradserve_core.dtypes import DType
from gradserve_kernels.linalg.stacks import DTYPE_NAMES
from gradserve_kernels.runtime.cuda.launch import Kernel

SOURCE = Path(__file__).with_name("kernel.cu")


def kernels_for(dtype: DType) -> Iterator[Kernel]:
    if dtype.name in DTYPE_NAMES:
        yield Kernel(SOURCE, f"linalg::swap_rows<{dtype.name}>")
