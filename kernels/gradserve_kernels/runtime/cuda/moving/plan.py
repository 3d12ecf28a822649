"""Lists the kernel that moves memory. It is the same for every dtype."""

from collections.abc import Iterator
from pathlib import Path

from gradserve_core.dtypes import DType
from gradserve_kernels.runtime.cuda.launch import Kernel

KERNEL = Kernel(Path(__file__).with_name("kernel.cu"), "move")


def kernels_for(dtype: DType) -> Iterator[Kernel]:
    yield KERNEL
