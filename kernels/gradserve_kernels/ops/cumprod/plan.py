"""Chooses the kernels of kernel.cu for a shape, and their launches."""

from collections.abc import Iterator
from functools import lru_cache
from pathlib import Path
from typing import Any, Literal, NamedTuple

from numpy.typing import NDArray

from gradserve_core.dtypes import DTYPES, NAMES, DType
from gradserve_kernels.cuda.launch import (
    Kernel,
    Launch,
    Limits,
    int64_struct,
    power_of_two_above,
    team_shared_bytes,
)
from gradserve_kernels.cuda.scan_tiling import SHARES, Tiler, Tiling, tile_type
from gradserve_kernels.lanes import Lanes, ceil_div

SOURCE = Path(__file__).with_name("kernel.cu")
# With fewer blocks to a multiprocessor than this, the last long walks leave the card half idle.
WALK_BLOCKS = 6
SHORT_WALK = 4
SPAN_THREADS = 512

Regime = Literal["whole", "walk", "spread"]


class Level(NamedTuple):
    """One level of the scan over tiles' Spans: `rows` for each lane, joined in groups."""

    rows: int
    join: Launch
    to_carries: Launch


class Plan(NamedTuple):
    regime: Regime
    tiling: Tiling
    lanes: NDArray[Any]
    launches: tuple[Launch, ...]
    levels: tuple[Level, ...]
    # The sizes of the extra buffers: the walk's products, or each level's Spans.
    scratch: tuple[int, ...]


@lru_cache(maxsize=1024)
def plan(lanes: Lanes, reverse: bool, dtype: DType, aligned: bool, limits: Limits) -> Plan:
    tiling = Tiler(lanes, dtype, 2 * _wide_bytes(dtype), limits).choose(aligned)
    regime: Regime = "spread"
    if tiling.tiles == 1:
        regime = "whole"
    elif tiling.tiles <= SHORT_WALK or tiling.blocks >= WALK_BLOCKS * limits.multiprocessors:
        regime = "walk"

    tile = tile_type(NAMES[dtype], tiling.access, tiling.share)
    grid = (tiling.spread_blocks(lanes) if regime == "spread" else tiling.blocks,)
    launches = tuple(
        Launch(Kernel(SOURCE, f"{name}<{tile}>"), grid, tiling.block, tiling.shared_bytes)
        for name in _TILE_KERNELS[regime]
    )
    levels = tuple(_levels(tiling.tiles, lanes.total, dtype)) if regime == "spread" else ()
    row_bytes = lanes.total * _wide_bytes(dtype)
    scratch = [2 * level.rows * row_bytes for level in levels]
    if regime == "walk":
        scratch = [(tiling.tiles - 1) * row_bytes]
    fields = int64_struct(*tiling.fields(lanes, reverse))
    return Plan(regime, tiling, fields, launches, levels, tuple(scratch))


def all_kernels() -> Iterator[Kernel]:
    """Every kernel that `plan` can choose."""
    for dtype in DTYPES:
        yield from _span_kernels(dtype)
        for access, by_size in SHARES.items():
            shares = by_size.get(dtype.itemsize, [])
            for regime, names in _TILE_KERNELS.items():
                for share in shares if regime == "whole" else shares[-1:]:
                    tile = tile_type(NAMES[dtype], access, share)
                    yield from (Kernel(SOURCE, f"{name}<{tile}>") for name in names)


_TILE_KERNELS: dict[Regime, tuple[str, ...]] = {
    "whole": ("whole_lanes",),
    "walk": ("walk_lanes",),
    "spread": ("summarise_tiles", "finish_tiles"),
}


def _wide_bytes(dtype: DType) -> int:
    return {"i": dtype.itemsize, "c": 16}.get(dtype.kind, 8)


def _span_kernels(dtype: DType) -> list[Kernel]:
    return [
        Kernel(SOURCE, f"{name}<{NAMES[dtype]}>") for name in ("join_spans", "spans_to_carries")
    ]


def _levels(rows: int, lanes: int, dtype: DType) -> Iterator[Level]:
    columns = min(8, power_of_two_above(lanes))
    block = (columns, SPAN_THREADS // columns, 1)
    shared_bytes = team_shared_bytes(block, 2 * _wide_bytes(dtype))
    while rows > 1:
        grid = (ceil_div(rows, block[1]), ceil_div(lanes, columns))
        yield Level(
            rows, *(Launch(each, grid, block, shared_bytes) for each in _span_kernels(dtype))
        )
        rows = grid[0]
