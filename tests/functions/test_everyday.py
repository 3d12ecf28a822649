"""Polynomials, distances, sums over samples and summaries, against NumPy, SciPy and mpmath."""

import mpmath as mp
import pandas as pd
import pytest
import scipy.spatial.distance
from gradserve.scipy.spatial.distance import cdist, pdist, squareform

import gradserve.numpy as np
from function_checks import assert_same, check_function, results_of
from gradserve import TraceError, grad
from gradserve.functions import scan
from gradserve.scipy import integrate, spatial, special, stats

RNG = np.random.default_rng(0)
X, Y = RNG.normal(size=(4, 5)), RNG.uniform(0.5, 2, (4, 5))
PLACES, COUNTS = np.cumsum(Y[0]), np.array([0, 1, 3, 7, 12])
METRICS = ["euclidean", "sqeuclidean", "cityblock", "chebyshev", "cosine", "correlation"]
P = np.polynomial
SERIES = [P.polynomial.polyval, P.chebyshev.chebval, P.legendre.legval, P.laguerre.lagval]
SERIES += [P.hermite.hermval, P.hermite_e.hermeval]
EDGES = np.array([-np.inf, -2, -1, -0.5, 0, 1e-30, 0.5, 1, 3, np.inf, np.nan])


def pieces(x, a):
    return (
        np.piecewise(x, [x < 0, x > 1], [np.square, np.sqrt, lambda v: a[0] * v]),
        np.piecewise(x[0], x[0] > 0, [lambda v, k: np.log(v) * k, 2], 3),
        np.piecewise(x[0], [COUNTS > 2, COUNTS > 5], [a[1], np.exp]),
        np.piecewise(PLACES, [PLACES > 2], [lambda v: v * a[2], 1]),
        np.piecewise(x[0, 0], [x[0, 0] < 0, x[0, 0] >= 0], [-1, np.sin]),
    )


def masked(x, a):
    y, kept = np.zeros_like(x), ~np.isnan(x)
    some = x[kept]
    y[kept] = stats.norm.logcdf(some, a[0], scale=a[1]) + np.polyval(a, np.clip(some, None, 0.3))
    y[kept] += np.where(some > 0, np.sqrt(some), a[2]) + some.astype(int)
    return y


def sums(y, x):
    return [
        (f(y, x), f(y[:, :4], x[:4]), f(y, dx=x[0], axis=0), f(y, y + x * 9), f(y[0, :2]))
        for f in (integrate.trapezoid, integrate.cumulative_trapezoid, integrate.simpson)
    ]


CASES = {
    "polyfit": (
        lambda x, y: (np.polyfit(x, y[0], 2), np.polyfit(COUNTS, y.T, 1, w=x)),
        PLACES,
        X,
    ),
    "coefficients": (
        lambda p: (
            (np.polyder(p), np.polyder(p, 2), np.polyint(p), np.polyint(p, 2, p[:2])),
            (np.polyadd(p, [1, 2]), np.polysub(p[0], p)),
        ),
        X[0],
    ),
    "series": (
        lambda x, c: [
            (f(x, c[0]), f(x[:2], c), f(x, c, False), f(x, [2]), f([0, 1], c[0, :2]), f(0.5, c))
            for f in SERIES
        ],
        X[0],
        Y,
    ),
    "series of narrow dtypes": (
        lambda x, k: [P.polynomial.polyval(*each) for each in [(x, x), (k, x), (x, k), (2.0, x)]],
        X[0].astype("f4"),
        COUNTS.astype("u1"),
    ),
    "piecewise": (pieces, X, Y[0]),
    "functions of a selection": (masked, np.where(Y > 1.5, np.nan, X), Y[0]),
    "array_equal": (
        lambda x: (
            np.array_equal(x, x),
            np.array_equal(x, x, equal_nan=True),
            np.array_equal(x[:2], x[:2]) & ~np.array(np.array_equal(x[:1], x[0])),
        ),
        EDGES,
    ),
    "distances": (
        lambda x, y: (
            [(cdist(x, y[:2], each), pdist(x, each)) for each in METRICS],
            (cdist(x, x), cdist(x, y, "minkowski", p=3), spatial.distance_matrix(x, y, 1)),
            (squareform(pdist(x)), squareform(cdist(y, y)), squareform(pdist(x[:1]))),
        ),
        X,
        Y,
    ),
    "sums over samples": (sums, X, PLACES),
    "a repeated sample": (lambda y: integrate.simpson(y[:4], [0, 1, 1, 2]), X[0]),
    "from zero": (lambda y: integrate.cumulative_trapezoid(y, axis=0, initial=0), X),
    "summaries": (
        lambda x, y: (
            (stats.zscore(x), stats.zscore(x, None, 1), stats.gmean(y), stats.entropy(y)),
            (stats.gmean(y, 1, weights=y), stats.entropy(y, y[0], 2, 1)),
            stats.entropy(y[0] * COUNTS),
        ),
        X,
        Y,
    ),
    "transforms": (
        lambda x, y: (
            (special.boxcox(y, x), special.boxcox1p(y, x), special.exprel(x), special.huber(y, x)),
            (special.inv_boxcox(y, x / 9), special.inv_boxcox1p(y, x / 9)),
        ),
        X,
        Y,
    ),
    "counting": (
        lambda x, y, k: (
            (special.binom(x, y), special.binom(y, k), special.comb(y + 3, k)),
            (special.comb(k[:, None], k), special.comb(k[1:, None], k, repetition=True)),
            (special.factorial(k - 1), special.factorial(y)),
        ),
        X,
        Y,
        COUNTS,
    ),
}


@pytest.mark.filterwarnings("ignore::RuntimeWarning", "ignore:.*as of SciPy 1.18")
@pytest.mark.parametrize("name", CASES)
def test_against_the_originals(client, name):
    check_function(client, *CASES[name])


def test_the_only_choice_from_no_items_is_the_empty_one(client):
    """SciPy 1.15 wrongly gives 0 for comb(0, 0) with repetition, so it is not the reference."""
    with client.put(np.arange(3)) as k:
        found = client.run(lambda k: special.comb(0, k, repetition=True), k)
    np.testing.assert_array_equal(found, [1, 0, 0])


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize("dtype", ["f4", "f8"])
def test_at_the_edges(client, dtype):
    def function(x, y):
        pairs = special.boxcox, special.boxcox1p, special.inv_boxcox, special.huber
        whole = x[1:3], x[4:5], x[6:9]
        counts = [f(np.concatenate(whole)[:, None], y) for f in (special.binom, special.comb)]
        return [f(x[:, None], y) for f in pairs], counts, special.exprel(x), stats.zscore(y * 0)

    given = EDGES.astype(dtype), np.array([-2, -0.5, 0, 0.5, 1, 4], dtype)
    assert_same(client.run(function, *given), results_of(function, *given))


@pytest.mark.parametrize(
    ("ours", "theirs", "points"),
    [
        (special.exprel, lambda x: mp.hyp1f1(1, 2, x), [0, 1e-9, 0.49, 0.51, -600, 712]),
        (
            lambda p: special.boxcox(3.0, p),
            lambda p: mp.log(3) * mp.hyp1f1(1, 2, p * mp.log(3)),
            [0, 1e-9, 0.5, -40],
        ),
        (
            lambda p: special.inv_boxcox(2.0, p),
            lambda p: mp.exp(2 * mp.hyp2f1(1, 1, 2, -2 * p)),
            [0, 1e-9, 0.024, 0.026],
        ),
        (lambda n: special.binom(n, 3), lambda n: mp.binomial(n, 3), [3, 10, 1000]),
    ],
)
def test_two_derivatives_where_the_usual_formula_cancels(client, ours, theirs, points):
    first = grad(lambda x: ours(x).sum())
    second = grad(lambda x: first(x).sum())
    found = client.run(lambda x: (ours(x), first(x), second(x)), np.array(points, float))
    with mp.workdps(40):
        expected = [[float(mp.diff(theirs, mp.mpf(x), n)) for x in points] for n in range(3)]
    np.testing.assert_allclose(found, expected, 1e-12)


@pytest.mark.parametrize(
    ("function", "says"),
    [
        (lambda x: np.piecewise(x, [x > 0], [lambda v: v - v.mean()]), "traced mask"),
        (lambda x: np.clip(x[x > 0], x, 9), "traced mask"),
        (lambda x: np.polyval(x[x > 0], 2), "traced mask"),
        (lambda x: np.polyfit(x, x, 1, cov=True), "np.polyfit.*lstsq"),
        (lambda x: cdist(X, x[None], "hamming"), "cdist.*euclidean"),
        (lambda x: cdist(X, x[None], w=Y[0]), "cdist.*with w"),
        (lambda x: scipy.spatial.distance.cdist(X, x[None]), "scipy.spatial.distance import cdist"),
        (lambda x: stats.zscore(x, nan_policy="omit"), "zscore.*nan_policy"),
        (lambda x: special.comb(x, 2, exact=True), "comb.*exact"),
        (lambda x: stats.gamma.cdf(x, 2), "gamma.cdf.*integrate the density"),
        (lambda x: (pd.Series(Y[0]) * x).pct_change(), "pct_change.*to_numpy"),
    ],
)
def test_refusals(client, function, says):
    with pytest.raises(TraceError, match=says):
        client.run(function, X[0])


def walk(draw):
    return lambda x: scan(lambda at, _: (at + draw(), at), x, None, length=3)[1]


@pytest.mark.parametrize(
    "function",
    [
        walk(np.random.randn),
        lambda x: walk(np.random.default_rng(0).normal)(x),
        lambda x: np.apply_along_axis(lambda row: np.random.normal(row), 0, x),
    ],
)
def test_a_draw_that_every_turn_would_share_is_refused(client, function):
    with pytest.raises(TraceError, match="same numbers in every turn"):
        client.run(function, X)


def test_a_stream_that_starts_anew_in_each_turn_is_allowed(client):
    function = walk(lambda: np.random.default_rng(0).normal())
    assert_same(client.run(function, X), results_of(function, X))
