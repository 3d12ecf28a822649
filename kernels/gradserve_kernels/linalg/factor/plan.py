"""Lists the kernels that factorise small matrices, and that tidy the libraries' results."""

from collections.abc import Iterator
from pathlib import Path

from gradserve_core.dtypes import DType
from gradserve_kernels.linalg.stacks import DTYPE_NAMES
from gradserve_kernels.runtime.cuda.launch import Kernel

SOURCE = Path(__file__).with_name("kernel.cu")
_NAMES = (
    *("small_cholesky", "small_lu", "small_qr", "small_eigh", "small_svd"),
    *("copy_triangle", "check_cholesky", "count_from_zero"),
)


def kernel(name: str, dtype: DType) -> Kernel:
    return Kernel(SOURCE, f"linalg::{name}<{dtype.name}>")


def kernels_for(dtype: DType) -> Iterator[Kernel]:
    if dtype.name in DTYPE_NAMES:
        yield from (kernel(name, dtype) for name in _NAMES)
