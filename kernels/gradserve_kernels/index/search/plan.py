"""Lists the search kernels."""

from collections.abc import Iterator
from pathlib import Path

from gradserve_core.dtypes import NAMES, DType
from gradserve_kernels.index import WIDE_DTYPES
from gradserve_kernels.runtime.cuda.launch import Kernel

SOURCE = Path(__file__).with_name("kernel.cu")


def kernels_for(dtype: DType) -> Iterator[Kernel]:
    if dtype in WIDE_DTYPES:
        yield Kernel(SOURCE, f"search<{NAMES[dtype]}>")
