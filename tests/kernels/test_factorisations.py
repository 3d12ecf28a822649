"""The factorisations' blocks, parts and memory, in process."""

import numpy as np
import optree
import pytest
import scipy.linalg

from gradserve_compiler import running
from gradserve_compiler.lowering import factorisations
from gradserve_compiler.plans import compile_program
from gradserve_core.dtypes import TensorType
from gradserve_core.ir import building, closed
from gradserve_core.primitives.factors import factor_shapes
from gradserve_core.steps import STEPS
from gradserve_kernels.devices import open_device
from gradserve_kernels.linalg import factor
from gradserve_kernels.linalg.factor import elimination
from gradserve_kernels.runtime.job import Job

RNG = np.random.default_rng(0)


def run_step(device, op, *arrays, **options):
    """The step's first result."""
    inputs = {f"in{number}": each for number, each in enumerate(arrays)}
    with building():
        program = closed(lambda *x: optree.tree_leaves(STEPS[op](*x, **options))[:1], arrays)
        schedule = compile_program(program, list(inputs), ["out"], 2**20)
    found = open_device(device).run(running.job(schedule, [], inputs), {})["out"]
    return found.get() if device == "cuda" else found


def complexes(*shape):
    return RNG.normal(size=shape) + 1j * RNG.normal(size=shape)


@pytest.fixture
def small_blocks(monkeypatch):
    monkeypatch.setattr(factorisations, "BLOCK_ROWS", 3)
    monkeypatch.setattr(elimination, "PANEL", 4)


def test_factors_in_blocks(device, small_blocks):
    a, b = complexes(2, 11, 11), complexes(2, 11, 2)
    np.testing.assert_allclose(run_step(device, "solve", a, b), np.linalg.solve(a, b), 1e-10)
    a = a + 20 * np.eye(11)
    np.testing.assert_allclose(run_step(device, "cholesky", a), np.linalg.cholesky(a), 1e-12)


@pytest.mark.parametrize("lower", [False, True])
@pytest.mark.parametrize("transpose", [False, True])
@pytest.mark.parametrize(("count", "n", "block"), [(1, 11, 3), (1, 70, 2048), (50, 5, 2048)])
def test_triangular_solves(device, monkeypatch, lower, transpose, count, n, block):
    monkeypatch.setattr(factorisations, "BLOCK_ROWS", block)
    a, b = complexes(count, n, n) + n * np.eye(n), complexes(count, n, 3)
    found = run_step(device, "solve_triangular", a, b, lower=lower, transpose=transpose)
    expected = scipy.linalg.solve_triangular(a[-1], b[-1], int(transpose), lower)
    np.testing.assert_allclose(found[-1], expected, 1e-10)


def test_a_long_stack_goes_in_parts_and_repeats_its_bits(device):
    a = RNG.normal(size=(300_000, 2, 2)) + 9 * np.eye(2)
    found = run_step(device, "inv", a)
    np.testing.assert_allclose(found, np.linalg.inv(a), 1e-12, 1e-15)
    np.testing.assert_array_equal(run_step(device, "inv", a), found)
    a[-2, 1, 1] = -1
    with pytest.raises(ValueError, match=r"matrix \[299998\]"):
        run_step(device, "cholesky", a)


@pytest.mark.parametrize("n", [2, 7, 32])
@pytest.mark.parametrize("draw", [lambda *shape: RNG.normal(size=shape), complexes])
def test_rotations_converge_on_hard_spectra(device, n, draw):
    steps = np.arange(n)
    spectra = [np.ones(n), steps < 1, steps % 2, 0.1**steps, 1 + 1e-15 * steps, (-1.0) ** steps]
    spectra += [0 * steps, 1e300 * (1 + steps), 1e-300 * (1 + steps)]
    values, turns = np.repeat(spectra, 8, 0), np.linalg.qr(draw(72, n, n)).Q
    a = (turns * values[:, None]) @ turns.conj().mT
    units = np.maximum(values.max(1, keepdims=True), 1e-300)
    np.testing.assert_allclose(
        run_step(device, "eigh", a) / units, np.sort(values) / units, 0, 1e-13
    )
    u = run_step(device, "svd", a)
    np.testing.assert_allclose(u.conj().mT @ u - np.eye(n), 0, 0, 1e-13)
    lengths = np.linalg.norm(u.conj().mT @ (a / units[:, None]), axis=2)
    np.testing.assert_allclose(lengths, -np.sort(-abs(values)) / units, 0, 1e-13)


SIZES = [(1000, 3, 3), (1, 9, 9), (3, 33, 33), (1, 200, 200), (1, 1000, 1000), (1, 2048, 2048)]
TALL_SIZES = [(1, 300, 2), (1, 100_000, 3), (1, 2_000_000, 2), (1, 50_000, 200)]


@pytest.mark.cuda
@pytest.mark.parametrize("dtype", [np.dtype("f8"), np.dtype("c16")], ids=str)
@pytest.mark.parametrize("method", ["cholesky", "lu", "qr", "eigh", "svd"])
def test_the_claim_covers_cusolvers_workspace(cupy, method, dtype):
    found = {}
    for count, m, n in SIZES + TALL_SIZES * (method == "qr"):
        # The largest is left out only because it would take seconds.
        if method == "svd" and n > 1000:
            continue
        a = cupy.asarray(RNG.normal(size=(count, n, m)) + 9 * n * np.eye(n, m), dtype)
        a = cupy.ascontiguousarray(a + a.swapaxes(1, 2)) if m == n else a
        shapes = {"lower": (n, n)} if method == "cholesky" else factor_shapes(method, m, n)
        dtypes = {"values": np.dtype("f8"), "pivots": np.dtype("i4")}
        types = {x: TensorType((count, *s[::-1]), dtypes.get(x, dtype)) for x, s in shapes.items()}
        spec, pool = factor.Factoring(method, (count,), m, n, dtype), cupy.cuda.MemoryPool()
        job = Job(factor.__name__, spec, {"a": a}, types)
        outputs = job.allocate(cupy.empty, {})
        with cupy.cuda.using_allocator(pool.malloc):
            job.run("cuda", job.inputs, outputs)
            cupy.cuda.get_current_stream().synchronize()
        found[count, m, n] = {"peak": pool.total_bytes(), "claim": spec.scratch}
    assert all(each["peak"] <= each["claim"] for each in found.values()), found
