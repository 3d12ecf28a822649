"""Products of vectors, matrices and tensors, against NumPy."""

import numpy as np
import pytest

from function_checks import assert_same, check_function, results_of
from gradserve import TraceError, grad

RNG = np.random.default_rng(0)


def reals(*shape):
    return RNG.normal(size=shape)


def complexes(*shape):
    return reals(*shape) + 1j * reals(*shape)


def einsums(*formulas):
    return lambda *x: [np.einsum(formula, *x) for formula in formulas]


def signals(a, v):
    modes = ("full", "same", "valid")
    return [f(*x, m) for f in (np.convolve, np.correlate) for x in ((a, v), (v, a)) for m in modes]


CASES = {
    "einsum of one": (
        einsums("ijk", "kji", "ijk->", "ijk->j", "...k->k...", "Ba..."),
        reals(2, 3, 4),
    ),
    "einsum of diagonals": (einsums("iji", "iji->ij", "iii->i", "i...i"), reals(3, 3, 3)),
    "einsum of two": (
        einsums("bij,bjk->bik", "bij, bjk", "bij,cjk->kc", "...j,...jk->...k", "abc,def->fa"),
        reals(2, 2, 3),
        complexes(2, 3, 4),
    ),
    "einsum of rows": (
        einsums("ij,ij->i", "ij,ij->ji", "ij,ij", "ij,kl"),
        reals(2, 3),
        reals(2, 3),
    ),
    "einsum broadcasts": (einsums("...ij,...jk", "aij,bjk"), reals(1, 2, 1), reals(3, 4, 2)),
    "einsum of many": (
        lambda a, b, c: np.einsum("ij,jk,k,,kl,ml->im", a, b, c, 2.0, b.T, a, optimize=True),
        reals(2, 3),
        reals(3, 4),
        reals(4),
    ),
    "einsum with lists": (
        lambda a, b: (np.einsum(a, [..., 1], b, [1, 0]), np.einsum(a, [0, 1], b, [1, 30], [30, 1])),
        reals(2, 3),
        reals(3, 4),
    ),
    "einsum of nothing": (einsums("ij,jk", "ij,jk->j"), reals(2, 0), reals(0, 3)),
    "tensordot": (
        lambda a, b: [np.tensordot(a, b, axes) for axes in (0, 1, ([1, -1], [2, 0]), (0, 1))],
        reals(2, 3, 4),
        reals(4, 2, 3),
    ),
    "dot and inner": (
        lambda a, b: (np.dot(a, b), np.dot(2, a), np.inner(a, b.swapaxes(1, 2)), np.inner(a, 2.0)),
        reals(2, 3),
        reals(4, 3, 2),
    ),
    "vectors": (
        lambda a, b: (
            np.vdot(a, a * b),
            np.vecdot(a, b),
            np.vecdot(a, a * b, axis=0, keepdims=True),
            np.matvec(a, b),
            np.vecmat(b, a.T),
            np.outer(a, b),
            np.kron(a, b),
            np.kron(b[0], a),
        ),
        complexes(2, 3),
        complexes(3),
    ),
    "trace": (lambda a: (np.trace(a), np.trace(a, 1, 2, 1), np.linalg.trace(a)), reals(2, 3, 4)),
    "cross": (
        lambda a, b: (np.cross(a, b), np.cross(a.T, b, axisa=0, axisc=0), np.linalg.cross(b, a)),
        reals(4, 3),
        reals(3),
    ),
    "linalg's products": (
        lambda a, v: (
            np.linalg.multi_dot([v, a.T, a, a.T]),
            np.linalg.multi_dot([v, a.T, a, v]),
            np.linalg.multi_dot([a, v]),
            np.linalg.matmul(a, v),
            np.linalg.outer(v, v),
            np.linalg.vecdot(a, v),
            np.linalg.tensordot(a, a, axes=2),
        ),
        reals(2, 3),
        reals(3),
    ),
    "signals": (signals, reals(7), reals(4)),
    "complex signals": (signals, complexes(5), complexes(3)),
}


@pytest.mark.parametrize("name", CASES)
def test_against_numpy(client, name):
    check_function(client, *CASES[name])


@pytest.mark.parametrize("dtype", ["bool", "int32", "float32"])
def test_dtypes_are_numpys(client, dtype):
    def products(a):
        sums = einsums("ij->j", "ii")(a) + einsums("ij,jk", "ij,ij->i")(a, a)
        return [*sums, np.trace(a), np.kron(a, a), np.tensordot(a, a), np.convolve(a[0], a[1])]

    a = RNG.integers(0, 3, (3, 3)).astype(dtype)
    assert_same(client.run(products, a), results_of(products, a))


def test_a_product_can_be_written_to(client):
    def written(a):
        found = [np.einsum("ij,kj", a, a), np.tensordot(a, a, 0), np.kron(a, a), np.vecdot(a, a)]
        for each in found:
            each[0] += 1
        return found

    assert_same(client.run(written, a := reals(2, 3)), results_of(written, a))


def test_einsum_plans_its_order(client):
    # From left to right, the first product would take 80 GB.
    u, v = reals(100_000), reals(100_000)
    found = client.run(lambda u, v: np.einsum("i,j,j->i", u, v, v), u, v)
    np.testing.assert_allclose(found, u * (v @ v))


@pytest.mark.parametrize(("n", "k"), [(300_000, 5), (140_000, 1100), (9000, 9000)])
def test_long_signals(client, n, k):
    a, v, weights = reals(n), reals(k), reals(n - k + 1)

    def both(a, v, weights):
        return np.convolve(a, v), grad(lambda v: np.correlate(a, v) @ weights)(v)

    full, slope = client.run(both, a, v, weights)
    np.testing.assert_allclose(full, np.convolve(a, v), 0, 1e-10)
    np.testing.assert_allclose(slope, np.correlate(a, weights), 0, 1e-9)


def test_a_nan_reaches_only_its_own_sums(client):
    a, v = np.array([1, 2, np.nan, 4, 5, 6, 7.0]), np.array([np.inf, 1])
    assert_same(client.run(signals, a, v), results_of(signals, a, v))


@pytest.mark.parametrize(
    ("call", "error", "words"),
    [
        (lambda a: np.einsum("ij,ij", a, a.T), ValueError, "lengths 2 and 3"),
        (lambda a: np.einsum("ii", a), ValueError, "unequal lengths"),
        (lambda a: np.einsum("ij->k", a), ValueError, "never appeared"),
        (lambda a: np.einsum("ij", a, order="F"), TraceError, "order"),
        (lambda a: np.tensordot(a, a, 1), ValueError, "equal lengths"),
        (lambda a: np.convolve(a, a), ValueError, "vmap"),
        (lambda a: np.convolve(a[0], a[1], "wrap"), ValueError, "mode"),
        (lambda a: np.linalg.multi_dot([a, a, a]), ValueError, "not aligned"),
    ],
)
def test_bad_calls(client, call, error, words):
    with pytest.raises(error, match=words):
        client.run(call, reals(2, 3))
