"""Cuts lanes into the tiles of scan_tile.cuh."""

from typing import Literal, NamedTuple

from gradserve_kernels.cuda.launch import (
    VECTOR_BYTES,
    WARP,
    Limits,
    round_up,
    team_shared_bytes,
    team_size,
)
from gradserve_kernels.lanes import Lanes, ceil_div

Access = Literal["VECTORS", "STRIDED", "STAGED"]

CACHE_LINE = 128
# The kernels' launch bound.
MOST_THREADS = 512
USUAL_THREADS = 256


class Share(NamedTuple):
    """What a thread holds: `run` consecutive elements of each of `rounds` lanes."""

    run: int
    rounds: int = 1


def _shares(*pairs: tuple[int, int]) -> tuple[Share, ...]:
    return tuple(Share(*pair) for pair in pairs)


# By access and element size. The last is the one for lanes longer than a tile. Staged runs are
# odd so that a warp's threads fall on different banks of shared memory.
SHARES: dict[Access, dict[int, tuple[Share, ...]]] = {
    "VECTORS": {
        2: _shares((8, 2), (16, 1)),
        4: _shares((4, 2), (8, 1), (16, 1)),
        8: _shares((2, 2), (4, 1), (8, 1)),
        16: _shares((2, 2), (4, 1)),
    },
    "STRIDED": {
        2: _shares((2, 8), (4, 4), (8, 2), (16, 1)),
        4: _shares((2, 4), (4, 2), (8, 1), (16, 1)),
        8: _shares((2, 2), (4, 1), (8, 1)),
        16: _shares((2, 2), (4, 1)),
    },
    "STAGED": {
        2: _shares((3, 6), (5, 4), (9, 2), (17, 1)),
        4: _shares((3, 4), (5, 2), (9, 1), (17, 1)),
        8: _shares((3, 2), (5, 1), (9, 1)),
        16: _shares((3, 1), (5, 1)),
    },
}


class Tiling(NamedTuple):
    access: Access
    share: Share
    block: tuple[int, int, int]
    lanes_per_block: int
    blocks: int
    tiles: int
    stage_start: int
    stage_bytes: int

    @property
    def shared_bytes(self) -> int:
        return self.stage_start + 2 * self.stage_bytes

    def fields(self, lanes: Lanes, reverse: bool) -> tuple[int, ...]:
        """The values of scan_tile.cuh's `Lanes`."""
        cut = (self.lanes_per_block, self.blocks, self.tiles, self.stage_start, self.stage_bytes)
        return (lanes.total, lanes.length, lanes.stride, reverse, *cut)


def tile_type(element: str, access: Access, share: Share) -> str:
    return f"ScanTile<{element}, {access}, {share.run}, {share.rounds}>"


def choose_tiling(
    lanes: Lanes, itemsize: int, value_bytes: int, aligned: bool, limits: Limits
) -> Tiling:
    """The cheapest tiling that holds lanes whole, or else the one with the longest tiles.

    `value_bytes` is the size of what a team scans; `aligned`, whether all tensors start on a
    vector boundary.
    """
    access: Access
    if lanes.stride == 1 and aligned and lanes.length * itemsize % VECTOR_BYTES == 0:
        access, columns = "VECTORS", 1
    elif lanes.stride < (side_by_side := min(WARP, CACHE_LINE // itemsize)):
        access, columns = "STAGED", lanes.stride & -lanes.stride
    else:
        access, columns = "STRIDED", side_by_side
    tilings = [
        _fit(lanes, itemsize, value_bytes, access, share, columns, limits)
        for share in SHARES[access][itemsize]
    ]
    whole = [tiling for tiling in tilings if tiling.tiles == 1]
    return min(whole, key=_instructions_per_lane, default=tilings[-1])


def _instructions_per_lane(tiling: Tiling) -> float:
    columns, team, groups = tiling.block
    scan_steps = (team - 1).bit_length() + columns * team // (4 * WARP)
    per_thread = 60 + tiling.share.rounds * (20 + 16 * tiling.share.run + 20 * scan_steps)
    return per_thread * columns * team * groups / tiling.lanes_per_block


def _fit(
    lanes: Lanes,
    itemsize: int,
    value_bytes: int,
    access: Access,
    share: Share,
    columns: int,
    limits: Limits,
) -> Tiling:
    threads = min(MOST_THREADS, limits.block_threads)
    while True:
        tiling = tile(lanes, itemsize, value_bytes, access, share, columns, threads, limits)
        if tiling.shared_bytes <= limits.shared_bytes:
            return tiling
        threads //= 2


def tile(
    lanes: Lanes,
    itemsize: int,
    value_bytes: int,
    access: Access,
    share: Share,
    columns: int,
    threads: int,
    limits: Limits,
) -> Tiling:
    # A staged tile is one stretch of memory, so it takes a slab's lanes together.
    together = lanes.stride if access == "STAGED" else 1
    fewest_groups = ceil_div(together, columns)
    room = threads // (columns * fewest_groups)
    in_warp = WARP // columns
    largest_team = room - room % in_warp if room >= in_warp else 1 << room.bit_length() - 1
    team = min(team_size(ceil_div(lanes.length, share.run), columns), largest_team)
    tiles = ceil_div(lanes.length, team * share.run)
    if team == 1:
        columns = WARP
    span = columns * team

    groups = ceil_div(together, columns)
    if tiles == 1:
        groups *= max(1, min(USUAL_THREADS // span, limits.block_depth) // groups)
    groups = round_up(groups, ceil_div(WARP, span))
    capacity = columns * groups * share.rounds
    lanes_per_block = capacity - capacity % together
    if tiles > 1 and access != "STRIDED":
        lanes_per_block = together

    block = (columns, team, groups)
    staged = lanes_per_block * min(lanes.length, team * share.run) * itemsize
    return Tiling(
        access,
        share,
        block,
        lanes_per_block,
        blocks=ceil_div(lanes.total, lanes_per_block),
        tiles=tiles,
        stage_start=round_up(team_shared_bytes(block, value_bytes), VECTOR_BYTES),
        stage_bytes=round_up(staged, VECTOR_BYTES) + VECTOR_BYTES if access == "STAGED" else 0,
    )
