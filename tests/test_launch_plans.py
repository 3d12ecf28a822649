"""Launch planning and compilation, which need no GPU."""

import math
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from accuracy import DTYPES
from gradserve_kernels.cuda.launch import OPTIONS, source_text
from gradserve_kernels.lanes import Lanes
from gradserve_kernels.ops.cumprod import plan as cumprod
from regimes import H100, SMALL, T4, cumprod_kernels, cumprod_shapes

KERNELS = list(cumprod.all_kernels())


def sizes(bits):
    return st.integers(0, bits).flatmap(lambda top: st.integers(2**top // 2 + 1, 2**top))


def assert_launchable(launch, limits):
    assert launch.kernel in KERNELS
    assert math.prod(launch.block) % 32 == 0
    assert math.prod(launch.block) <= limits.block_threads
    assert (*launch.block, 1, 1)[2] <= limits.block_depth
    assert 0 < launch.grid[0] < 2**31
    assert 0 < (*launch.grid, 1)[1] < 2**16
    assert launch.shared_bytes <= limits.shared_bytes


@settings(max_examples=1500)
@given(
    lanes=st.builds(Lanes, sizes(12), sizes(24), sizes(12)).filter(lambda n: math.prod(n) < 2**36),
    dtype=st.sampled_from(DTYPES).map(np.dtype),
    aligned=st.booleans(),
    limits=st.sampled_from([H100, T4]),
)
def test_cumprod_plans_fit_the_device_with_under_5_percent_scratch(lanes, dtype, aligned, limits):
    plan = cumprod.plan(lanes, False, dtype, aligned, limits)
    for launch in (*plan.launches, *(level.launch(plan.join) for level in plan.levels)):
        assert_launchable(launch, limits)
    most_threads = 256 if plan.regime != "whole" else 384 if dtype.kind == "c" else 512
    assert math.prod(plan.tiling.block) <= most_threads
    assert sum(plan.scratch) < 0.05 * math.prod(lanes) * dtype.itemsize


def test_the_regime_tests_reach_every_kernel():
    reached = set()
    for dtype in DTYPES:
        for shape in cumprod_shapes(dtype):
            reached |= cumprod_kernels(
                cumprod.plan(Lanes(*shape), False, np.dtype(dtype), True, SMALL)
            )
    assert {kernel.name for kernel in set(KERNELS) - reached} == set()


@pytest.mark.skipif(sys.platform == "darwin", reason="NVRTC has no macOS build")
@pytest.mark.parametrize("architecture", [75, 90, 120])
def test_kernels_compile(architecture):
    """All for the oldest GPU. Only ptx.cuh differs on later ones, and bfloat16 uses all of it."""
    import cupy  # noqa: F401 - it finds the NVRTC library
    from cupy_backends.cuda.libs import nvrtc

    def compile_one(kernel):
        program = nvrtc.createProgram(source_text(kernel.source), kernel.source.name, [], [])
        try:
            nvrtc.addNameExpression(program, kernel.name)
            nvrtc.compileProgram(program, [*OPTIONS, f"-arch=sm_{architecture}"])
        except nvrtc.NVRTCError:
            return f"{kernel.name}: {nvrtc.getProgramLog(program)}"
        else:
            return nvrtc.getProgramLog(program).strip("\0\n ")
        finally:
            nvrtc.destroyProgram(program)

    chosen = [kernel for kernel in KERNELS if architecture == 75 or "bfloat16" in kernel.name]
    with ThreadPoolExecutor() as pool:
        assert [log for log in pool.map(compile_one, chosen) if log] == []
