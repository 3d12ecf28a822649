"""Chooses how a GPU selects. kernel.cu explains the two ways, rounds and radix selection."""

from collections.abc import Iterator
from pathlib import Path

from gradserve_core.dtypes import NAMES, DType
from gradserve_kernels.index import WIDE_DTYPES
from gradserve_kernels.index.select import FEW
from gradserve_kernels.runtime.cuda.launch import Kernel
from gradserve_kernels.runtime.job import GRANULE
from gradserve_kernels.runtime.lanes import ceil_div

SOURCE = Path(__file__).with_name("kernel.cu")
# A thread holds one of these numbers of candidates in its registers.
CAPACITIES = (1, 4, FEW)
# These are kernel.cu's TILE and sizeof(Search).
TILE = 8192
SEARCH_BYTES = 8 * (256 + 5)


def share(k: int) -> int:
    """Returns the most elements that a thread picks its k from."""
    return max(64, 16 * k)


def rounds(length: int, k: int) -> list[int]:
    """Returns the number of threads for each row in each round. The last round has one."""
    parts = ceil_div(length, share(k))
    return [parts, *rounds(parts * k, k)] if parts > 1 else [1]


def scratch_bytes(rows: int, length: int, k: int) -> int:
    if k > FEW:
        return rows * SEARCH_BYTES + GRANULE
    return sum(8 * rows * parts * k + GRANULE for parts in rounds(length, k)[:-1])


def keeping(k: int, dtype: DType) -> Kernel:
    return Kernel(SOURCE, f"keep_best<{NAMES[dtype]}, {min(n for n in CAPACITIES if n >= k)}>")


def radix_kernels(dtype: DType) -> list[Kernel]:
    names = ("count_digits", "choose_digit", "collect")
    return [Kernel(SOURCE, f"{name}<{NAMES[dtype]}>") for name in names]


def kernels_for(dtype: DType) -> Iterator[Kernel]:
    if dtype in WIDE_DTYPES:
        yield from (*(keeping(k, dtype) for k in CAPACITIES), *radix_kernels(dtype))
