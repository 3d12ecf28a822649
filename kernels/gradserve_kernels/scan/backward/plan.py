"""Chooses the kernels of kernel.cu for a shape, and their launches.

There are three regimes. In "whole", a lane fits one tile. In "walk", one block goes through a
lane's tiles in turn. In "spread", each tile has its own block. runtime/lanes.py defines the terms
lane, tile and span.
"""

from collections.abc import Iterator
from functools import lru_cache
from pathlib import Path
from typing import Any, Literal, NamedTuple

from numpy.typing import NDArray

from gradserve_core.dtypes import NAMES, DType
from gradserve_kernels.runtime.cuda.launch import (
    Kernel,
    Launch,
    Level,
    Limits,
    int64_struct,
    levels,
)
from gradserve_kernels.runtime.cuda.scan_tiling import SHARES, Tiler, Tiling, tile_type
from gradserve_kernels.runtime.lanes import Lanes

SOURCE = Path(__file__).with_name("kernel.cu")
# With fewer blocks per multiprocessor than this, the last long walks leave the GPU half idle.
WALK_BLOCKS = 6
SHORT_WALK = 8

Regime = Literal["whole", "walk", "spread"]


class Plan(NamedTuple):
    regime: Regime
    tiling: Tiling
    lanes: NDArray[Any]
    launches: tuple[Launch, ...]
    levels: tuple[Level, ...]
    join: Kernel
    to_carries: Kernel
    # These are the sizes of the extra buffers, for the walk's products or each level's spans.
    scratch: tuple[int, ...]


@lru_cache(maxsize=1024)
def plan(lanes: Lanes, reverse: bool, dtype: DType, aligned: bool, limits: Limits) -> Plan:
    span_bytes = span_size(dtype)
    tiler = Tiler(lanes, dtype, span_bytes, limits)
    tiling = tiler.choose(aligned)
    walkable = tiling.tiles <= SHORT_WALK or tiling.blocks >= WALK_BLOCKS * limits.multiprocessors
    regime: Regime
    if tiling.tiles == 1:
        regime = "whole"
    elif walkable and _walks(dtype):
        regime = "walk"
    else:
        regime, tiling = "spread", tiler.choose(aligned, spread=True)

    tile = tile_type(NAMES[dtype], tiling.access, tiling.share)
    grid = (tiling.spread_blocks(lanes) if regime == "spread" else tiling.blocks,)
    launches = tuple(
        Launch(Kernel(SOURCE, f"{name}<{tile}>"), grid, tiling.block, tiling.shared_bytes)
        for name in _TILE_KERNELS[regime]
    )
    rows = tiling.tiles if regime == "spread" else 1
    stages = tuple(levels(rows, lanes.total, span_bytes))
    scratch = [level.rows * lanes.total * span_bytes for level in stages]
    if regime == "walk":
        scratch = [(tiling.tiles - 1) * lanes.total * span_bytes // 2]
    fields = int64_struct(*tiling.fields(lanes, reverse))
    return Plan(regime, tiling, fields, launches, stages, *_span_kernels(dtype), tuple(scratch))


def kernels_for(dtype: DType) -> Iterator[Kernel]:
    """Yields every kernel that `plan` can choose."""
    yield from _span_kernels(dtype)
    for access, by_size in SHARES.items():
        shares = by_size.get(dtype.itemsize, [])
        for regime, names in _TILE_KERNELS.items():
            cuts = access != "VECTORS" or dtype.itemsize == 2
            cuts &= regime != "walk" or _walks(dtype)
            for share in shares if regime == "whole" else shares[-1:] * cuts:
                tile = tile_type(NAMES[dtype], access, share)
                yield from (Kernel(SOURCE, f"{name}<{tile}>") for name in names)


_TILE_KERNELS: dict[Regime, tuple[str, ...]] = {
    "whole": ("whole_lanes",),
    "walk": ("walk_lanes",),
    "spread": ("summarise_tiles", "finish_tiles"),
}


def _walks(dtype: DType) -> bool:
    """Returns whether a dtype may use the walk regime.

    complex128 may not, since its compensated scan in a walk costs more than a second read.
    """
    return dtype.itemsize < 16


def span_size(dtype: DType) -> int:
    """Returns an upper bound on sizeof(Span), which a test checks."""
    return {"int32": 8, "float64": 32, "complex64": 32, "complex128": 48}.get(NAMES[dtype], 16)


def _span_kernels(dtype: DType) -> tuple[Kernel, Kernel]:
    element = NAMES[dtype]
    return Kernel(SOURCE, f"join_spans<{element}>"), Kernel(SOURCE, f"spans_to_carries<{element}>")
