"""Small shapes that between them reach every kernel."""

import itertools
from functools import cache

import numpy as np

from gradserve_kernels.cuda.launch import Limits
from gradserve_kernels.lanes import Lanes
from gradserve_kernels.ops.cumprod import plan as cumprod

H100 = Limits(multiprocessors=132, block_threads=1024, block_depth=64, shared_bytes=232448)
T4 = Limits(multiprocessors=40, block_threads=1024, block_depth=64, shared_bytes=65536)
# Small tensors fill this one, so they take the paths that large ones take on a real GPU.
SMALL = H100._replace(multiprocessors=1)

LENGTHS = [1, 2, 3, 4, 5, 7, 8, 9, 16, 17, 24, 33, 128, 257, 700, 1100, 2200, 4099, 8200, 20008]


def cumprod_kernels(plan):
    levels = [plan.to_carries, plan.join][: len(plan.levels)]
    return {launch.kernel for launch in plan.launches} | set(levels)


@cache
def cumprod_shapes(dtype):
    """As (slabs, length, stride)."""
    shapes = {}
    for stride, length, slabs in itertools.product([1, 3, 4, 37], LENGTHS, [1, 7]):
        # More than one block, the last of them part full.
        lanes = Lanes(max(slabs, 9001 // (length * stride)), length, stride)
        plan = cumprod.plan(lanes, False, np.dtype(dtype), True, SMALL)
        shapes.setdefault((plan.launches[0].kernel, plan.tiling.block[1] > 32), tuple(lanes))
    # Staged and strided at once; two levels of carries; the CPU's tiles and strips.
    more = [(7, 3100, 3), (2, 9000, 7), (1, 18000, 17), (2, 70001, 1), (1, 520, 300)]
    return [*shapes.values(), *more]
