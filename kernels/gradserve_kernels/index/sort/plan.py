"""Lists the kernels that sort short rows, and that make long rows' keys."""

from collections.abc import Iterator
from pathlib import Path

from gradserve_core.dtypes import NAMES, DType
from gradserve_kernels.index import WIDE_DTYPES
from gradserve_kernels.runtime.cuda.launch import Kernel

SOURCE = Path(__file__).with_name("kernel.cu")


def kernels_for(dtype: DType) -> Iterator[Kernel]:
    if dtype in WIDE_DTYPES:
        yield from (
            Kernel(SOURCE, f"{name}<{NAMES[dtype]}>") for name in ("sort_rows", "make_keys")
        )
