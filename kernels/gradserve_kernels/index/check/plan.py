"""Lists the kernels that check indices."""

from collections.abc import Iterator
from pathlib import Path

from gradserve_core.dtypes import INTEGERS, NAMES, DType
from gradserve_kernels.runtime.cuda.launch import Kernel

SOURCE = Path(__file__).with_name("kernel.cu")


def kernels_for(dtype: DType) -> Iterator[Kernel]:
    for name in ("check_range", "find_fault") if dtype in INTEGERS else ():
        yield Kernel(SOURCE, f"{name}<{NAMES[dtype]}>")
