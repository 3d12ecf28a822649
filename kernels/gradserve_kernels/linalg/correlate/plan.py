"""Plans a correlation's launches."""

from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from gradserve_core.dtypes import DType
from gradserve_kernels.linalg.correlate import Correlation
from gradserve_kernels.runtime.cuda.launch import Kernel, Launch
from gradserve_kernels.runtime.lanes import ceil_div

SOURCE = Path(__file__).with_name("kernel.cu")
BLOCK = 256
# One launch has at most this many threads, and each adds at most this many terms.
THREADS, TERMS = 1 << 21, 1024


class Part(NamedTuple):
    """Threads `first` up to `last` each add terms `start` up to `stop` of their own piece."""

    first: int
    last: int
    piece_length: int
    start: int
    stop: int


def kernels_for(dtype: DType) -> Iterator[Kernel]:
    if dtype.name in ("int64", "float64", "complex128"):
        yield Kernel(SOURCE, f"add_terms<{dtype.name}>")
        yield Kernel(SOURCE, f"add_pieces<{dtype.name}>")


def launch(kernel: Kernel, threads: int) -> Launch:
    return Launch(kernel, (ceil_div(threads, BLOCK),), (BLOCK,))


def parts(spec: Correlation) -> Iterator[Part]:
    threads, piece = spec.pieces * spec.rows * spec.length, ceil_div(spec.y_length, spec.pieces)
    for first in range(0, threads, THREADS):
        for start in range(0, piece, TERMS):
            yield Part(
                first, min(first + THREADS, threads), piece, start, min(start + TERMS, piece)
            )
