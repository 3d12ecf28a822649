"""Tensors of more than 2^31 elements, where a 32-bit offset would go wrong.

Inputs are small integers, so results are exact. CuPy checks them, a chunk at a time.
"""

import math

import numpy as np
import pytest

import gradserve_kernels as kernels
from gradserve_compiler.prepared import target_of
from gradserve_kernels.devices import open_device
from prepared_jobs import Traced
from traced_jobs import job_of

pytestmark = [pytest.mark.cuda, pytest.mark.huge, pytest.mark.xdist_group("one at a time")]
CHUNK = 2**26


@pytest.fixture(scope="module")
def cupy(cupy):
    if cupy.cuda.Device().mem_info[0] < 40e9:
        pytest.skip("needs 40 GB of free GPU memory")
    pool = cupy.cuda.MemoryPool()
    # Its cache would otherwise fill the card, and other tests' servers could not start.
    pool.set_limit(40 * 10**9)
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


@pytest.mark.parametrize(
    ("shape", "axis"),
    [((2**31 + 4099,), 0), ((2**20 + 3, 2049), 0), ((2**19 + 1, 4096), 1), ((2**19, 4099), 1)],
)
def test_reductions(cupy, shape, axis):
    x = hashed(cupy, shape, "h % 100 == 0 ? 100 : h % 100")
    out_grad = (cupy.arange(x.size // shape[axis]) % 7 + 1).astype("float32")
    out_grad = out_grad.reshape([1 if n == axis else size for n, size in enumerate(shape)])
    grads = cupy.broadcast_to(out_grad, shape)
    got = kernels.sum_grad(out_grad, x_shape=shape, axis=axis)
    assert all(cupy.array_equal(got[rows], grads[rows]) for rows in row_chunks(shape))
    del got

    # Every lane is long enough to hold the maximum, 100.
    ties = [(x[rows] == 100).sum(axis, keepdims=True) for rows in row_chunks(shape)]
    shares = out_grad / (cupy.concatenate(ties) if axis else sum(ties))
    shares = cupy.broadcast_to(shares.astype("float32"), shape)
    got = kernels.max_grad(x, out_grad, axis=axis)
    for rows in row_chunks(shape):
        assert cupy.array_equal(got[rows], (x[rows] == 100) * shares[rows])


@pytest.mark.parametrize(("lanes", "length", "k"), [(2**19 + 1, 4096, 3), (1, 2**31 + 4099, 2**17)])
def test_topk(cupy, lanes, length, k):
    lane = cupy.arange(lanes)[:, None]
    indices = length - 1 - cupy.arange(k) * (length // k) - lane % 100
    out_grad = (indices % 1000 + 1).astype("float32")
    got = kernels.topk_grad(indices, out_grad, x_shape=(lanes, length)).reshape(-1)
    assert cupy.array_equal(got[lane * length + indices], out_grad)
    assert sum(int(cupy.count_nonzero(got[part])) for part in row_chunks(got.shape)) == lanes * k


@pytest.mark.parametrize("broadcast", [False, True])
def test_set_value(cupy, broadcast):
    shape = (2**20 + 3, 2052)
    out_grad = hashed(cupy, shape, "h % 7 + 1")
    value_shape = (2048,) if broadcast else (shape[0], 2048)
    index = (slice(None, None, -1), slice(4, None))
    x_grad, value_grad = kernels.set_value_grad(out_grad, index, value_shape=value_shape)
    total = 0
    for rows in row_chunks(shape):
        assert cupy.array_equal(x_grad[rows, :4], out_grad[rows, :4])
        assert not x_grad[rows, 4:].any()
        total = total + out_grad[rows, 4:].sum(0)
        assert broadcast or cupy.array_equal(value_grad[::-1][rows], out_grad[rows, 4:])
    assert not broadcast or cupy.array_equal(value_grad, total)


def test_lookups_and_their_gradient(cupy):
    rng = np.random.default_rng(0)
    rows, columns = (rng.integers(-9, 9, n).astype("float32") for n in (2**19 + 9, 4096))
    places = rng.integers(len(rows) - 20, len(rows), 50)
    weights = rng.integers(-3, 4, (len(places), len(columns))).astype("float32")

    def total(rows, columns):
        return np.sum((rows[:, None] + columns)[places] * weights)

    job = job_of(total, rows, columns, wrt=[0, 1])
    found = {a.shape: a.get() for a in open_device("cuda").run(job, {}).values()}
    assert found[()] == np.sum((rows[places, None] + columns) * weights)
    np.testing.assert_array_equal(found[rows.shape], np.bincount(places, weights.sum(1), len(rows)))
    np.testing.assert_array_equal(found[columns.shape], weights.sum(0))


@pytest.mark.parametrize("shape", [(2**25 + 3, 65), (65, 2**25 + 3), (2**31 + 5, 1)])
def test_a_generated_kernel(cupy, shape):
    def function(x):
        running = np.cumsum(x + 1, int(shape[0] > shape[1]))
        return running, np.sum(running.astype("f8"))

    x, gpu = hashed(cupy, shape, "h % 3"), open_device("cuda")
    traced = Traced(function, np.broadcast_to(np.float32(0), shape))
    prepared = traced.prepared_for(target_of(gpu).machine)
    assert [each[:10] for each in prepared.kernels] == ["row kernel"]
    running, total = gpu.run(prepared.job(dict.fromkeys(traced.tensors, x)), {}).values()
    x, running = (each if shape[0] > shape[1] else each.T for each in (x, running))
    expected_total = 0
    for first in range(0, len(x), step := CHUNK // x.shape[1]):
        expected = cupy.cumsum(x[first : first + step] + 1, 1)
        assert bool((running[first : first + step] == expected).all())
        expected_total += float(expected.sum(dtype="f8"))
    assert float(total) == expected_total
