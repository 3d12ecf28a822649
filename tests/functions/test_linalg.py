"""Solves, factorisations and norms, against NumPy and SciPy."""

import numpy as np
import pytest

from function_checks import assert_same, check_function, results_of
from gradserve.scipy import linalg

RNG = np.random.default_rng(0)


def reals(*shape):
    return RNG.normal(size=shape)


def complexes(*shape):
    return reals(*shape) + 1j * reals(*shape)


def spread(x):
    """Far from singular and from repeated values, but with no symmetry."""
    return x / 2 + np.eye(*x.shape[-2:]) * (2 + 1.5 * np.arange(x.shape[-1]))


def adjoint(x):
    return np.conj(np.swapaxes(x, -1, -2))


def projectors(vectors):
    """Each column times its own adjoint, which does not depend on the column's sign."""
    return vectors[..., :, None, :] * np.conj(vectors)[..., None, :, :]


def eigenpairs(found):
    return found[0], projectors(found[1])


def singular_triples(found):
    u, s, vh = found
    k = s.shape[-1]
    terms = u[..., :, :k, None] * vh[..., None, :k, :]
    return s, terms, u[..., k:] @ adjoint(u[..., k:]), adjoint(vh[..., k:, :]) @ vh[..., k:, :]


SQUARE, COMPLEX = spread(reals(3, 3)), spread(complexes(3, 3))
# Their rows are out of order, so that they need pivots.
STACK, SHUFFLED = spread(reals(2, 1, 3, 3))[..., [2, 0, 1], :], COMPLEX[[1, 2, 0]]
TALL, WIDE = spread(reals(4, 2)), spread(complexes(2, 4))
STRUCTURES = ["gen", "sym", "her", "pos", "lower triangular", "diagonal", "tridiagonal"]
ORDERS = [None, "fro", "nuc", 1, -1, 2, -2, np.inf, -np.inf]

CASES = {
    "solve": (
        lambda a, b, v: [np.linalg.solve(a, b), np.linalg.solve(a, v), np.linalg.solve(a[0, 0], b)],
        STACK,
        reals(4, 3, 2),
        complexes(3),
    ),
    "inv and powers": (
        lambda a: [np.linalg.inv(a), *(np.linalg.matrix_power(a / 4, n) for n in (0, 1, 5, -2))],
        STACK,
    ),
    "determinants": (lambda a: (np.linalg.det(a), *np.linalg.slogdet(a), linalg.det(a)), STACK),
    "complex determinants": (lambda a: (np.linalg.det(a), *np.linalg.slogdet(a)), SHUFFLED),
    "cholesky": (
        lambda a: (np.linalg.cholesky(a), np.linalg.cholesky(a, upper=True), linalg.cholesky(a)),
        COMPLEX,
    ),
    "qr": (lambda a: [np.linalg.qr(a, mode) for mode in ("reduced", "complete", "r")], TALL),
    "wide qr": (lambda a: (np.linalg.qr(a).Q, np.linalg.qr(a).R), WIDE),
    "eigh": (
        lambda a: (eigenpairs(np.linalg.eigh(a)), np.linalg.eigvalsh(a, "U")),
        spread(complexes(2, 3, 3)),
    ),
    "svd": (lambda a: (singular_triples(np.linalg.svd(a)), np.linalg.svdvals(a)), TALL),
    "wide svd": (lambda a: singular_triples(np.linalg.svd(a, full_matrices=False))[:2], WIDE),
    "hermitian": (
        lambda a: (np.linalg.svd(a, False, False, True), np.linalg.pinv(a, hermitian=True)),
        COMPLEX,
    ),
    "pinv": (lambda a: (np.linalg.pinv(a), np.linalg.pinv(a.T, rtol=None)), WIDE),
    "truncated pinv": (lambda a: np.linalg.pinv(a, 0.55), spread(complexes(4, 3))),
    "lstsq": (lambda a, b: np.linalg.lstsq(a, b), TALL, reals(4)),
    "wide lstsq": (lambda a, b: np.linalg.lstsq(a, b, rcond=-1), WIDE, reals(2, 3)),
    "rank": (
        lambda a: [np.linalg.matrix_rank(*x) for x in [(a.T @ a,), (a @ a.T,), (a, 3.0), (a[0],)]],
        TALL,
    ),
    "norms": (
        lambda a: [np.linalg.norm(a, order, (2, 0), order == 2) for order in ORDERS],
        reals(3, 2, 2),
    ),
    "other norms": (
        lambda a: (np.linalg.matrix_norm(a, ord=2), np.linalg.vector_norm(a), linalg.norm(a, 1)),
        WIDE,
    ),
    "cond": (lambda a: [np.linalg.cond(a, p) for p in (None, -2, 1, "fro")], SQUARE),
    "tensors": (
        lambda a, b: (
            np.linalg.tensorinv(a),
            np.linalg.tensorsolve(np.moveaxis(a, 2, 0), b, axes=(0,)),
        ),
        spread(reals(4, 4)).reshape(2, 2, 4),
        reals(2, 2),
    ),
    "triangles": (
        lambda a, b: [
            linalg.solve_triangular(a, b, *options)
            for options in [(), (1, True), ("C", False, True), ("N", True, True)]
        ],
        COMPLEX,
        reals(3, 2),
    ),
    "cho_solve": (
        lambda a, b: [linalg.cho_solve(linalg.cho_factor(a, lower), b) for lower in (True, False)],
        COMPLEX,
        reals(3),
    ),
    "lu": (
        lambda a, b: [f := linalg.lu_factor(a), *(linalg.lu_solve(f, b, n) for n in range(3))],
        SHUFFLED,
        reals(3),
    ),
    "structures": (
        lambda a, b: [linalg.solve(a, b, assume_a=each) for each in STRUCTURES] + [linalg.inv(a)],
        COMPLEX,
        reals(3),
    ),
    "transposed": (lambda a, b: linalg.solve(a, b, transposed=True), SQUARE, reals(3, 2)),
    "SciPy's eigh": (
        lambda a, b: (
            eigenpairs(linalg.eigh(a, lower=False, subset_by_index=(1, 2))),
            eigenpairs(linalg.eigh(a, b)),
            eigenpairs(linalg.eigh(a, b, lower=False, type=3)),
            linalg.eigvalsh(a, b, type=2),
        ),
        SQUARE,
        4 * np.eye(3) + reals(3, 3) / 4,
    ),
    "SciPy's factors": (
        lambda a: (
            [linalg.qr(a, mode=mode) for mode in ("full", "r", "economic")],
            singular_triples(linalg.svd(a)),
            linalg.svdvals(a),
        ),
        TALL,
    ),
    "SciPy's least squares": (
        lambda a, b: (
            linalg.lstsq(a, b)[::3],
            linalg.lstsq(a, b)[1].sum(),
            linalg.pinv(a, atol=3.0, return_rank=True),
        ),
        TALL,
        reals(4, 2),
    ),
    "block_diag": (lambda a, v: linalg.block_diag(a, 2, v, a.T), TALL, complexes(2)),
    "toeplitz": (lambda c, r: (linalg.toeplitz(c), linalg.toeplitz(c, r)), complexes(3), reals(4)),
    "expm": (linalg.expm, np.stack([SQUARE / 8, 9 * (SQUARE - SQUARE.T)])),
}


@pytest.mark.parametrize("name", CASES)
def test_against_numpy(client, name):
    check_function(client, *CASES[name])


def everything(a):
    """Each factorisation, in a form that no choice of signs changes."""
    m, n = a.shape[-2:]
    square, (u, s, vh) = a[..., : min(m, n), : min(m, n)], np.linalg.svd(a)
    values, vectors = np.linalg.eigh(square)
    return [
        *np.linalg.qr(a),
        *np.linalg.qr(a, "complete"),
        *np.linalg.slogdet(square),
        np.linalg.det(square),
        np.linalg.inv(square),
        np.linalg.cholesky(square @ adjoint(square)),
        np.linalg.pinv(a),
        s,
        u[..., : min(m, n)] @ vh[..., : min(m, n), :],
        u @ adjoint(u),
        values,
        (vectors * np.exp(values / 100)[..., None, :]) @ adjoint(vectors),
    ]


@pytest.mark.parametrize("draw", [reals, complexes])
@pytest.mark.parametrize(
    "shape", [(1, 1), (200, 3, 3), (2, 8, 8), (33, 21, 17), (2, 12, 9), (2, 40, 50), (40, 36, 36)]
)
def test_each_size_of_kernel(client, draw, shape):
    a = draw(*shape)
    for found, expected in zip(client.run(everything, a), everything(a), strict=True):
        np.testing.assert_allclose(found, expected, 1e-7, 1e-8, strict=True)


@pytest.mark.parametrize("shape", [(0, 0), (2, 0, 0), (0, 3, 3), (3, 0), (0, 2)])
def test_empty_matrices(client, shape):
    assert_same(client.run(everything, a := np.zeros(shape)), results_of(everything, a))


@pytest.mark.parametrize("dtype", ["int32", "uint8", "float32", "complex64"])
def test_dtypes_are_numpys(client, dtype):
    def some(a):
        fit = np.linalg.lstsq(a, a[:, 0])
        return [*everything(a), np.linalg.solve(a[:2], a[0]), fit[0], fit[3], np.linalg.cond(a)]

    a = np.array([[3, 1], [2, 5], [1, 1]], dtype)
    for found, expected in zip(client.run(some, a), some(a), strict=True):
        np.testing.assert_allclose(found, expected, 1e-5, 1e-6, strict=True)
