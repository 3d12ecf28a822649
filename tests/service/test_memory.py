"""A job's real peak of memory is inside what the server claims for it.

Jobs run on resident tensors and keep their results, since that leaves a claim the least slack.
"""

import math
import tracemalloc
from contextlib import suppress

import numpy as np
import pytest
from scipy import special

import runaways
from accuracy import normal
from gradserve import functions
from gradserve_kernels.devices import open_device
from gradserve_kernels.ops import OPS
from prepared_jobs import Traced
from supervisors import Counting, StopError
from traced_jobs import job_of

CHECKS = {op.name: op.check for op in OPS}
# As (slabs, length, stride), with lanes along the middle axis.
SHAPES = [(1, 1, 1), (3, 50, 7), (1, 700_001, 1), (300_000, 1, 1), (150_000, 2, 1), (1, 9000, 40)]
SHAPES += [(40, 9000, 1), (2, 3, 60_000)]


@pytest.fixture
def peak_of(device, request):
    """Gives the most bytes that a function allocates on the device at once."""

    def on_the_cpu(function):
        tracemalloc.start()
        try:
            function()
            return tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()

    def on_the_gpu(function):
        cupy = request.getfixturevalue("cupy")
        pool, peaks = cupy.cuda.MemoryPool(), [0]

        def allocate(size):
            memory = pool.malloc(size)
            peaks.append(pool.used_bytes())
            return memory

        with cupy.cuda.using_allocator(allocate):
            function()
        return max(peaks)

    return on_the_cpu if device == "cpu" else on_the_gpu


@pytest.fixture
def assert_inside_claim(device, peak_of):
    opened = open_device(device)

    def resident(array):
        opened.copy(np.array(array, order="C"), kept := opened.resident(array.shape, array.dtype))
        return kept

    def check(job, about):
        job = job._replace(inputs={name: resident(each) for name, each in job.inputs.items()})
        outputs = {name: opened.resident(*tensor_type) for name, tensor_type in job.outputs.items()}
        # The first run compiles.
        opened.run_from_host(job, outputs)
        peak = peak_of(lambda: opened.run_from_host(job, outputs))
        peak += sum(each.nbytes for each in outputs.values())
        assert peak <= opened.peak_memory(job, [], keep=True), about

    return check


REDUCTIONS = [("sum", {}), ("mean", {}), ("prod", {}), ("min", {}), ("logsumexp", {})]
REDUCTIONS += [("p_norm", {"porder": order, "epsilon": 1.0}) for order in (1, 2, 3, -math.inf)]


def op_jobs(rng, shape, dtype):
    x, lane_grads = normal(rng, shape, dtype), normal(rng, shape[::2], dtype)
    # Infinities send the rules down their slower paths, which keep more.
    x.flat[0] = lane_grads.flat[0] = np.inf
    yield "cumprod", CHECKS["cumprod"](x, x, axis=1)
    for op, options in REDUCTIONS[: 3 if x.dtype.kind == "c" else None]:
        yield (op, options), CHECKS[op](x=x, out_grad=lane_grads, axis=1, **options)
    for value_shape in (shape, shape[2:], (*shape[:2], 1), ()):
        yield "set_value", CHECKS["set_value"](x, [1], [-1], [-(2**40)], [-1], (), (), value_shape)
    if x.dtype.kind != "c":
        order = np.argsort(rng.random(shape), 1)
        yield "topk", CHECKS["topk"](order, x, shape, axis=1)
        yield "top 1", CHECKS["topk"](order[:, :1].astype("i4"), x[:, :1], shape, axis=1)


@pytest.mark.parametrize("dtype", ["bfloat16", "float64", "complex128"])
def test_ops(assert_inside_claim, dtype):
    rng = np.random.default_rng(0)
    for shape in SHAPES:
        for name, job in op_jobs(rng, shape, dtype):
            assert_inside_claim(job, (name, shape))


def many_operands(x):
    return sum(np.flip(x, n % 3).astype("f2") ** (n + x) for n in range(7))


def writes(x):
    y = x * 2
    y[:, ::2] = y[:, ::-2] * x[:, :1]
    return np.concatenate([y, x.T.reshape(x.shape)], 1)


GRAPHS = {
    "the book": lambda x: np.cumprod(1 - x * np.exp(x[0]), 1) * x,
    "sigmoids": lambda x: np.where(x > 0, functions.sigmoid(x) * np.tanh(x), abs(x) ** x),
    "many operands": many_operands,
    "complex": lambda x: abs(functions.sigmoid(x * 1j) ** x + np.prod(x + 1j, 1, keepdims=True)),
    "integers": lambda x: x * (x.astype("i4") ** x.astype("i8")).cumsum(1),
    "statistics": lambda x: x.std(1) + x.max(1) * x.prod(1) + np.linalg.norm(x, 3, 1),
    "softmax": lambda x: functions.softmax(x, 1) * functions.logsumexp(x, 0),
    "topk": lambda x: functions.topk(x, 1, 1)[0] + functions.topk(x, x.shape[1], 1)[0],
    "products": lambda x: x[:, :, :40] @ (x[:, :, :40].swapaxes(1, 2) @ x[:, :, :40]),
    "writes": writes,
    "pairs": lambda x: runaways.slip(x, x.ravel()[:1500, None], x.ravel()[:1500]),
}


@pytest.mark.parametrize("function", GRAPHS.values(), ids=GRAPHS)
@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_graphs(assert_inside_claim, function, dtype):
    for shape in SHAPES:
        x = normal(np.random.default_rng(0), shape, dtype)
        assert_inside_claim(job_of(lambda x: np.sum(function(x)), x, wrt=[0]), shape)


def look_ups(x):
    few, many = (np.abs(x * scale).astype(int) % scale for scale in (9, 100_000))
    return x[0][few] + x.ravel()[many] + np.bincount(few.ravel(), x.ravel(), 9).sum()


def factorisations(x):
    small, large = x.reshape(-1, 3, 3) + 9 * np.eye(3), x[:, :150] + 50 * np.eye(150)
    solved = [np.linalg.inv(a).sum() + np.linalg.svdvals(a).sum() for a in (small, large)]
    return sum(solved) + np.linalg.cholesky(large @ large.T).sum()


FAMILIES = {
    "look-ups": look_ups,
    "order": lambda x: np.sort(x) * np.median(x, 0) + np.maximum.accumulate(np.sort(x, None))[9],
    "special functions": lambda x: special.gammaln(x) * special.log_ndtr(x) + special.betaln(x, 2),
    "random numbers": lambda x: x * functions.normal(3, x.shape),
    "factorisations": factorisations,
    "convolution": lambda x: np.convolve(x.ravel(), x[0, :50]),
    "a scan": lambda x: functions.scan(lambda h, row: (np.tanh(h + row), h), x[0], x)[1],
}


@pytest.mark.parametrize("function", FAMILIES.values(), ids=FAMILIES)
def test_each_family_of_functions(assert_inside_claim, function):
    x = np.random.default_rng(0).uniform(0.5, 2, (150, 3000))
    assert_inside_claim(job_of(lambda x: np.sum(function(x)), x, wrt=[0]), "")


@pytest.mark.parametrize("sides", [(1, 3000, 2000), (1, 40, 2**18), (500, 150, 150)])
def test_products_that_go_in_blocks(assert_inside_claim, device, sides):
    stack, m, k = sides
    x = np.ones((stack, m * (3 if device == "cuda" else 1), k * (4 if device == "cuda" else 1)))
    assert_inside_claim(job_of(lambda x: x @ x.swapaxes(1, 2), x), sides)


def test_a_row_that_is_sorted_in_pieces(assert_inside_claim, device):
    x = np.random.default_rng(0).random(20_000_000 if device == "cuda" else 1_500_000)
    assert_inside_claim(job_of(np.sort, x), "")


def test_a_broadcast_of_a_trillion_elements_takes_no_memory_for_its_size(device, peak_of):
    job, opened = (
        job_of(runaways.slip, 1.0, *runaways.operands(10**6), wrt=[0]),
        open_device(device),
    )

    def begin():
        with suppress(StopError):
            Counting(stop_at=300).run(device, job)

    begin()
    assert peak_of(begin) <= opened.peak_memory(job, list(job.inputs.values()), False) < 2**28


def test_a_cpu_reuses_its_scratch_and_keeps_no_more_than_its_share():
    cpu, x = open_device("cpu"), np.random.default_rng(0).normal(size=(512, 256))
    cpu.limit_memory(16 * 3 * x.nbytes)
    traced, held = Traced(lambda x: np.sort(np.sort(x * 2, 0) + 1, 1) - np.sort(-x, 1), x), []
    for _ in range(3):
        found = traced.uncompiled(cpu)
        np.testing.assert_array_equal(found, np.sort(np.sort(x * 2, 0) + 1, 1) - np.sort(-x, 1))
        held.append(cpu.held_memory())
    assert 0 < held[0] == held[2] <= 3 * x.nbytes
    cpu.trim_memory()
    assert cpu.held_memory() == 0
