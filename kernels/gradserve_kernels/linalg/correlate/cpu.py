"""Correlates with a Numba kernel. The threads divide up the sums, in tiles."""

from gradserve_kernels.linalg.correlate import Correlation
from gradserve_kernels.runtime.compiling import compiling
from gradserve_kernels.runtime.cpu.threads import in_parallel, kernel
from gradserve_kernels.runtime.job import Array
from gradserve_kernels.runtime.lanes import ceil_div
from gradserve_kernels.runtime.supervision import checkpoint

# A tile of sums stays in the cache, and gets this many terms between two checkpoints.
TILE, TERMS = 1024, 8192


def run(spec: Correlation, x: Array, y: Array, out: Array) -> None:
    # Inputs may be read-only, which is another type to Numba. So they all are made so.
    x, y, out = (each.reshape(spec.rows, -1) for each in (x, y, out))
    x.flags.writeable = y.flags.writeable = False
    tiles = ceil_div(spec.length, TILE)

    def work(first: int, last: int) -> None:
        for start in range(0, spec.y_length, TERMS):
            checkpoint()
            _add_terms(first, last, tiles, start, spec.offset, x, y, out)

    with compiling(_add_terms, x.dtype):
        work(0, 0)
    in_parallel(work, spec.rows * tiles, out.size * spec.y_length // 4)


@kernel
def _add_terms(
    first: int, last: int, tiles: int, start: int, offset: int, x: Array, y: Array, out: Array
) -> None:
    for item in range(first, last):
        row, begin = item // tiles, item % tiles * TILE
        end = min(begin + TILE, out.shape[1])
        if start == 0:
            out[row, begin:end] = 0
        for j in range(start, min(start + TERMS, y.shape[1])):
            shift, weight = j + offset, y[row, j]
            low, high = max(begin, -shift), min(end, x.shape[1] - shift)
            if low < high:
                sums, terms = out[row, low:high], x[row, low + shift : high + shift]
                for i in range(high - low):
                    sums[i] += terms[i] * weight


def workspace(spec: Correlation, **tensors: Array) -> int:
    return 0
