"""Chooses how a GPU scatters. kernel.cu explains the two ways, private copies and sorting."""

from collections.abc import Iterator
from pathlib import Path

from gradserve_core.dtypes import NAMES, DType
from gradserve_kernels.index import WIDE_DTYPES, sort
from gradserve_kernels.index.scatter import Op, Sizes
from gradserve_kernels.runtime.cuda.launch import WARP, Kernel
from gradserve_kernels.runtime.job import GRANULE
from gradserve_kernels.runtime.lanes import ceil_div

SOURCE = Path(__file__).with_name("kernel.cu")
MARK_SEGMENTS, FIND_DESCENT = Kernel(SOURCE, "mark_segments"), Kernel(SOURCE, "find_descent")
# This is kernel.cu's FAN: how many values one thread joins at each level of a tree.
FAN = 32
# A table with more rows than this is not copied.
MOST_PRIVATE_ROWS = 2048
# A thread with a private copy takes this many values at most.
LONGEST_SHARE = 2 * MOST_PRIVATE_ROWS
# This many threads fill a GPU, and copies of this many cells in all stay in its cache.
ENOUGH_THREADS = 1 << 17
CACHED_CELLS = 1 << 19
# A warp keeps a copy of a table of up to this many rows and columns in shared memory.
MOST_WARP_ROWS, MOST_WARP_COLUMNS = 512, 4
# That pays from this many values on.
LEAST_WARP_VALUES = 4096


def has_warp_copies(sizes: Sizes) -> bool:
    is_small = sizes.rows <= MOST_WARP_ROWS and sizes.inner <= MOST_WARP_COLUMNS
    return is_small and sizes.k >= LEAST_WARP_VALUES


def has_few_segments(op: Op, sizes: Sizes) -> bool:
    return op == "add" and sizes.rows > sizes.k


def private_copies(sizes: Sizes) -> int:
    """Returns how many copies of each table are made, or 0 if the indices are sorted instead."""
    if sizes.rows > MOST_PRIVATE_ROWS:
        return 0
    if has_warp_copies(sizes):
        useful = ceil_div(2 * ENOUGH_THREADS // WARP, sizes.slabs * sizes.inner)
        return max(ceil_div(sizes.k, WARP * LONGEST_SHARE), min(sizes.k // MOST_WARP_ROWS, useful))
    affordable = max(sizes.k // (2 * sizes.rows), CACHED_CELLS // sizes.cells)
    useful = min(sizes.k // 16, ceil_div(ENOUGH_THREADS, sizes.slabs * sizes.inner))
    return max(ceil_div(sizes.k, LONGEST_SHARE), min(affordable, useful))


def chunk_counts(k: int) -> list[int]:
    """Returns how many whole chunks each level of the tree over k sorted values has."""
    return [k // FAN, *chunk_counts(k // FAN)] if k >= FAN else []


def scratch_bytes(op: Op, sizes: Sizes) -> int:
    if op == "put":
        return 0
    if copies := private_copies(sizes):
        return 8 * copies * sizes.cells + GRANULE
    chunks = sizes.slabs * sizes.inner * sum(chunk_counts(sizes.k))
    segments = 0 if has_few_segments(op, sizes) else 2 * sizes.rows
    own = 8 * (sizes.batch * (sizes.k + segments) + chunks) + 4 * GRANULE
    return own + sort.scratch_bytes(sizes.batch, sizes.k)


def kernel(name: str, op: Op, dtype: DType) -> Kernel:
    monoid = NAMES[dtype] if op == "put" else f"{op.title()}<{NAMES[dtype]}>"
    return Kernel(SOURCE, f"{name}<{monoid}>")


def kernels_for(dtype: DType) -> Iterator[Kernel]:
    if dtype in WIDE_DTYPES:
        yield from (MARK_SEGMENTS, FIND_DESCENT, kernel("put", "put", dtype))
        yield kernel("join_few_segments", "add", dtype)
        copying = ("fill_copies", "fill_warp_copies", "join_copies", "store_copies")
        for name in (*copying, "join_chunks", "join_segments"):
            yield from (kernel(name, "add", dtype), kernel(name, "max", dtype))
