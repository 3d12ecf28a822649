"""Tensors of more than 2^31 elements, where a 32-bit offset would go wrong.

Inputs are small integers, so results are exact. CuPy checks them, a chunk at a time.
"""

import math

import pytest

import gradserve_kernels as kernels

pytestmark = [pytest.mark.cuda, pytest.mark.huge, pytest.mark.xdist_group("one at a time")]
CHUNK = 2**26


@pytest.fixture(scope="module")
def cupy(cupy):
    if cupy.cuda.Device().mem_info[0] < 40e9:
        pytest.skip("needs 40 GB of free GPU memory")
    pool = cupy.cuda.MemoryPool()
    with cupy.cuda.using_allocator(pool.malloc):
        yield cupy
    pool.free_all_blocks()


def hashed(cupy, shape, expression):
    """A float32 tensor of `expression`, in which `h` is a hash of the element's offset."""
    assert math.prod(shape) > 2**31
    mix = "unsigned long long h = (i + 1) * 0x9e3779b97f4a7c15ull; h ^= h >> 31; h *= h; h >>= 32;"
    fill = cupy.ElementwiseKernel("", "float32 out", f"{mix} out = {expression};", "hashed")
    return fill(cupy.empty(shape, "float32"))


def row_chunks(shape):
    rows = max(1, CHUNK // math.prod(shape[1:]))
    return [slice(first, first + rows) for first in range(0, shape[0], rows)]


@pytest.mark.parametrize(
    ("shape", "axis"),
    [
        ((2**31 + 4099,), 0),
        ((2**20 + 3, 2049), 0),
        ((2**19 + 1, 4096), 1),
        ((2**19, 4099), 1),
        ((1025, 2048, 1024), 1),
    ],
)
def test_cumprod(cupy, shape, axis):
    x = hashed(cupy, shape, "h & 64 ? 1 : -1")
    out_grad = hashed(cupy, shape, "int(h % 7) - 3")
    got = kernels.cumprod_grad(x, out_grad, axis=axis)

    # With x of ±1, x_grad * x is the sum of y * out_grad from there on.
    product, ahead, total = 1, 0, got[:1] * x[:1]
    for rows in row_chunks(shape):
        y = cupy.cumprod(x[rows], axis) * product
        sums = cupy.cumsum(y * out_grad[rows], axis) + ahead
        if axis == 0:
            product, ahead = y[-1:], sums[-1:]
        else:
            total = sums[:, -1:]
        assert cupy.array_equal(got[rows] * x[rows], total - sums + y * out_grad[rows])
    assert axis == 1 or cupy.array_equal(total, ahead)
