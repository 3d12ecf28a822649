"""Linear algebra on singular, repeated, huge and faulty matrices."""

import itertools

import numpy as np
import pytest
import scipy.linalg

from gradserve import (
    InvalidArgumentError,
    TooLargeError,
    TraceError,
    grad,
    hessian,
    jacobian,
    jvp,
    vmap,
)
from gradserve.scipy import linalg

RNG = np.random.default_rng(0)


def leibniz(a):
    """The determinant as a polynomial, whose derivatives need no linear algebra."""
    total = 0
    for order in itertools.permutations(range(len(a))):
        term = (-1) ** sum(x > y for x, y in itertools.combinations(order, 2))
        for row, column in enumerate(order):
            term = term * a[row, column]
        total = total + term
    return total


def of_rank(rank, m, n):
    return RNG.integers(-3, 4, (m, rank)) @ RNG.integers(-3, 4, (rank, n)) * 1.0


def slope_along(function, a, way, step=1e-5):
    return (function(a + step * way) - function(a - step * way)) / (2 * step)


def test_the_determinant_has_three_derivatives_at_every_rank(client):
    def derivatives(a, u, v):
        def along(f, way):
            return lambda x: jvp(f, (x,), (way,))[1]

        return [
            [g(a), along(g, u)(a), along(along(g, u), v)(a)]
            for g in (grad(np.linalg.det), grad(leibniz))
        ]

    stack = np.stack([*(of_rank(rank, 4, 4) for rank in range(5)), np.eye(4), np.eye(4, k=1)])
    found, expected = client.run(
        vmap(derivatives, (0, None, None)), stack, *RNG.normal(size=(2, 4, 4))
    )
    np.testing.assert_allclose(found, expected, 1e-11, 1e-10)


def test_a_determinant_does_not_overflow_in_its_parts(client):
    sizes = np.array([1e200, 1e200, -1e-150, 1e-150, 1e-100])
    value, slopes = client.value_and_grad(np.linalg.det)(np.diag(sizes))
    assert value == pytest.approx(-1, 1e-12)
    np.testing.assert_allclose(slopes, np.diag(-1 / sizes), 1e-12)


def test_a_singular_matrix_has_a_determinant_but_no_condition_number(client):
    def some(a):
        return np.linalg.det(a), *np.linalg.slogdet(a), np.linalg.cond(a, 1), np.linalg.cond(0 * a)

    assert client.run(some, np.array([[1.0, 2], [2, 4]])) == (0, 0, -np.inf, np.inf, np.inf)


def test_repeated_values_have_derivatives(client):
    turn = np.linalg.qr(RNG.normal(size=(4, 4))).Q
    a = (turn * [2.0, 2, 2, 5]) @ turn.T

    def slopes(a):
        return [
            grad(lambda a: np.sum(np.log(np.linalg.eigh((a + a.T) / 2).eigenvalues)))(a),
            grad(lambda a: np.sum(np.log(np.linalg.svd(a).S)))(a),
            grad(lambda a: np.linalg.norm(a, "nuc"))(a),
        ]

    expected = [np.linalg.inv(a), np.linalg.inv(a), np.eye(4)]
    np.testing.assert_allclose(client.run(slopes, a), expected, 0, 1e-13)


@pytest.mark.parametrize(
    "vector",
    [
        lambda a: np.linalg.eigh(a).eigenvectors[:, -1],
        lambda a: np.linalg.svd(a).U[:, 0],
        lambda a: np.linalg.svd(a[:3], full_matrices=False).Vh[0],
    ],
)
def test_a_single_vector_has_a_derivative_though_others_repeat(client, vector):
    a, way = np.outer(x := np.array([1.0, 2, -1, 3]), x), RNG.normal(size=(4, 4))

    def loss(a):
        return (vector(a) @ np.arange(4)) ** 2

    slopes, along = client.run(lambda a, way: (grad(loss)(a), jvp(loss, (a,), (way,))[1]), a, way)
    np.testing.assert_allclose([np.vdot(slopes, way), along], slope_along(loss, a, way), 1e-6)


def test_a_vector_of_a_repeated_value_has_no_derivative(client):
    def logarithm(a):
        values, vectors = np.linalg.eigh(a)
        return ((vectors * np.log(values)) @ vectors.T)[1, 0]

    # Here the vectors' gradient happens to be 0, and leaving them out would give a wrong 0.
    assert np.isnan(client.grad(logarithm)(np.eye(2))).any()


def test_the_columns_that_complete_u_do_not_spoil_the_others(client):
    def loss(a):
        return (np.linalg.svd(a).U[:, 0] @ np.arange(1, 4)) ** 2

    a, way = np.eye(3, 2) * [2, 1], RNG.normal(size=(3, 2))
    assert np.vdot(client.grad(loss)(a), way) == pytest.approx(slope_along(loss, a, way))


def test_the_leading_element_of_a_vector_is_positive(client):
    def vectors(a):
        return np.linalg.eigh(a).eigenvectors.T, np.linalg.svd(a).Vh

    found = client.run(vectors, np.array([[2.0, -1], [-1, 2]]))
    np.testing.assert_allclose(found, np.array([[[1, 1], [1, -1]], [[1, -1], [1, 1]]]) / 2**0.5)


@pytest.mark.parametrize("shape", [(5, 4), (3, 5)])
def test_least_squares_at_deficient_rank(client, shape):
    left, right, b = (
        RNG.normal(size=(shape[0], 2)),
        RNG.normal(size=(2, shape[1])),
        np.arange(shape[0]),
    )
    ways = RNG.normal(size=left.shape), RNG.normal(size=right.shape)

    def loss(t):
        a = (left + t * ways[0]) @ (right + t * ways[1])
        return np.sum(np.linalg.lstsq(a, b, 1e-10)[0] ** 2) + np.sum(np.linalg.pinv(a, 1e-10))

    slope, curvature = client.run(lambda t: (grad(loss)(t), hessian(loss)(t)), 0.0)
    assert slope == pytest.approx(slope_along(loss, 0, 1), 1e-6)
    assert curvature == pytest.approx((loss(1e-4) - 2 * loss(0) + loss(-1e-4)) / 1e-8, 1e-4)


def test_pinv_has_a_second_derivative_at_the_identity(client):
    def both(a):
        return [hessian(lambda a, f=f: f(a)[0, 1])(a) for f in (np.linalg.inv, linalg.pinv)]

    np.testing.assert_allclose(*client.run(both, np.eye(2)), 0, 1e-14)


def test_an_ill_conditioned_fit_has_small_residuals(client):
    a = np.vander(t := np.linspace(0, 1, 50), 14)
    fit = client.run(lambda a, y: np.linalg.lstsq(a, y)[0], a, np.exp(t))
    assert np.abs(a @ fit - np.exp(t)).max() < 1e-12


def test_a_shared_matrix_is_not_copied_for_each_row(client):
    # A copy for each row would take 13 GB.
    a, rows = RNG.normal(size=(400, 400)) + 30 * np.eye(400), RNG.normal(size=(10_000, 400))
    found = client.run(vmap(lambda a, b: np.linalg.solve(a, b)[0], (None, 0)), a, rows)
    np.testing.assert_allclose(found, rows @ np.linalg.inv(a)[0], 0, 1e-12)


def test_the_exponential_of_stiff_and_nilpotent_matrices(client):
    stack = np.array([[[-1e5, 1e5], [1, -1]], [[1, 1e8], [0, -1]], [[0, 3], [0, 0]]])
    np.testing.assert_allclose(client.run(linalg.expm, stack), scipy.linalg.expm(stack), 1e-10)
    slopes = client.run(jacobian(linalg.expm), np.zeros((2, 2)))
    np.testing.assert_allclose(slopes.reshape(4, 4), np.eye(4), 0, 1e-15)


@pytest.mark.parametrize("n", [3, 40])
@pytest.mark.parametrize(
    ("call", "words"),
    [
        (np.linalg.inv, "is singular"),
        (lambda a: linalg.solve_triangular(a, a), "is singular"),
        (np.linalg.cholesky, "is not positive definite"),
    ],
)
def test_a_faulty_matrix_is_named(client, call, words, n):
    stack = np.tile(np.eye(n), (2, 20, 1, 1))
    stack[1, 7, 1, 1] = stack[1, 9, 0, 0] = 0
    with pytest.raises(InvalidArgumentError, match=rf"matrix \[1, 7\] of the stack {words}"):
        client.run(call, stack)


@pytest.mark.parametrize("n", [3, 40])
@pytest.mark.parametrize("bad", [np.nan, np.inf])
def test_a_matrix_that_is_not_finite_spoils_no_other(client, bad, n):
    def each(a):
        factors = [*np.linalg.eigh(a), *np.linalg.svd(a), np.linalg.pinv(a), np.linalg.qr(a).R]
        return [*factors, np.linalg.slogdet(a).logabsdet]

    stack = RNG.normal(size=(2, n, n))
    stack[0, 1, 0] = bad
    for found in client.run(each, stack):
        assert [np.isfinite(x).all() for x in found] == [False, True]
    with pytest.raises(InvalidArgumentError, match="not finite"):
        client.run(np.linalg.cholesky, np.diag([bad] * n))


def test_the_other_triangle_is_never_read(client):
    def each(a):
        found = np.linalg.cholesky(a), np.linalg.eigvalsh(a), linalg.cho_solve((a, True), a[1])
        return sum(map(np.sum, found))

    value, slopes = client.value_and_grad(each)(np.array([[4, np.nan], [1, 3]]))
    assert value == pytest.approx(each(np.array([[4.0, 0], [1, 3]])))
    assert np.isfinite(slopes).all()
    assert slopes[0, 1] == 0


@pytest.mark.parametrize(
    ("call", "error", "words"),
    [
        (lambda a: np.linalg.inv(a[:2]), np.linalg.LinAlgError, "square matrix"),
        (lambda a: np.linalg.solve(a, a[:2]), InvalidArgumentError, "must have 3 rows"),
        (lambda a: np.linalg.qr(a, "raw"), TraceError, "'reduced'"),
        (lambda a: linalg.qr(a, pivoting=True), TraceError, "svd"),
        (lambda a: linalg.eigh(a, subset_by_value=(0, 1)), TraceError, "subset_by_index"),
        (lambda a: linalg.lu_solve((a, [0, 3, 2]), a), InvalidArgumentError, "out of range"),
        (
            lambda a: np.linalg.svdvals(np.broadcast_to(a[0, 0], (9000, 9000))),
            TooLargeError,
            "largest is 2,560",
        ),
    ],
)
def test_bad_calls(client, call, error, words):
    with pytest.raises(error, match=words):
        client.run(call, np.eye(3))
