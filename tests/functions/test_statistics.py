"""Reductions and statistics, against NumPy."""

import numpy as np
import pytest

from function_checks import check_function

RNG = np.random.default_rng(0)
X, Y = RNG.normal(size=(3, 4)), RNG.uniform(0.5, 2, (3, 4))
Z, PLACES = X + 1j * Y, np.cumsum(Y[0])
SOME = np.array([[1, 0, 1, 1], [0, 1, 1, 0], [1, 1, 1, 0]], bool)
GAPS = np.where(SOME, X, np.nan)
BYTES = RNG.integers(0, 256, (3, 4), np.uint8)
CASES = {
    "sums and products": (
        lambda x, some: (
            np.sum(x, 0, None, None, True, 2.5, some),
            np.prod(x, (0, 1), where=some, initial=3),
            np.mean(x**2, 1, where=some),
            np.mean(x),
        ),
        X,
        SOME,
    ),
    "extremes": (
        lambda x, some: (
            np.max(x, 1, initial=0.3),
            np.amin(x, 0, where=some, initial=5),
            np.amax(x[:0], 0, initial=-1) * np.min(x),
            np.ptp(x, 1, keepdims=True),
        ),
        X,
        SOME,
    ),
    "spread": (
        lambda x, z, some: (
            np.var(x, 1, where=some, correction=1),
            np.std(z, 1, where=some),
            np.std(x, 0, mean=x[:1] / 2, keepdims=True),
        ),
        X,
        Z,
        SOME,
    ),
    "with NaN skipped": (
        lambda x: [f(x, 1) for f in (np.nansum, np.nanprod, np.nanmean, np.nanvar, np.nanstd)],
        GAPS,
    ),
    "extremes with NaN skipped": (
        lambda x: (np.nanmax(x, 0), np.nanmin(x), np.fmax.reduce(x), np.fmin.reduce(x, 1)),
        GAPS,
    ),
    "truth": (
        lambda x, some: (
            np.any(x > 1, 0),
            np.all(x, keepdims=True),
            np.all(x > 0, 1, where=some),
            np.any(x[:0]),
            np.count_nonzero(x > 0, 1),
            np.logical_or.reduce(x > 1),
            np.logical_and.reduce(x < 1, 1),
        ),
        X,
        SOME,
    ),
    "a ufunc's reduce": (
        lambda x: [
            f.reduce(x) for f in (np.add, np.multiply, np.maximum, np.minimum, np.logaddexp)
        ],
        X,
    ),
    "small integers": (
        lambda x: (np.sum(x), np.prod(x, 0), np.max(x, 1), np.mean(x), np.std(x), np.nansum(x)),
        BYTES,
    ),
    "large unsigned integers": (
        lambda x: (np.max(x), np.min(x), np.sum(x), np.sum(x, dtype="i2")),
        np.array([3, 2**63 + 5, 2**62], "u8"),
    ),
    "average": (
        lambda x, y: (
            np.average(x, weights=y),
            np.average(x, 1, y[0], True, keepdims=True),
            np.average(x, (1, 0), y.T),
            np.average(x, 0, returned=True),
        ),
        X,
        Y,
    ),
    "cov": (
        lambda x, y: (
            np.cov(x),
            np.cov(x[0], y[0], bias=True),
            np.cov(x, y, False, fweights=[1, 3, 2]),
            np.cov(x[0], aweights=y[0], ddof=2),
        ),
        X,
        Y,
    ),
    "corrcoef": (lambda x, z: (np.corrcoef(x, rowvar=False), np.corrcoef(z), np.cov(z)), X, Z),
    "trapezoid": (
        lambda x, y: (np.trapezoid(x, y), np.trapezoid(x, y[:, 0], axis=0), np.trapezoid(x, dx=2)),
        X,
        Y,
    ),
    "gradient": (
        lambda x, places: (
            np.gradient(x),
            np.gradient(x, 0.5, places, edge_order=2),
            np.gradient(x[:2], places[0], axis=0),
        ),
        X,
        PLACES,
    ),
}


@pytest.mark.parametrize("name", CASES)
def test_against_numpy(client, name):
    check_function(client, *CASES[name])


@pytest.mark.parametrize("function", [np.nanstd, np.nanvar])
def test_a_constant_lane_with_gaps_has_gradient_0(client, function):
    value, gradient = client.value_and_grad(function)(np.array([0.7, np.nan, *[0.7] * 10]))
    assert (value, gradient.tolist()) == (0, [0] * 12)


def test_a_lane_of_only_nan_leaves_the_others_gradients_alone(client):
    x = np.array([[np.nan, np.nan], [1, 4]])
    for function, expected in [
        (np.nanmean, [0.5] * 2),
        (np.nanmax, [0, 1]),
        (np.nanstd, [-0.5, 0.5]),
    ]:
        value, pull = client.vjp(lambda x, f=function: f(x, 1), x)
        assert np.isnan(value).tolist() == [True, False]
        np.testing.assert_allclose(pull([1, 1])[0], [[0, 0], expected])


def test_a_statistic_is_right_where_its_parts_would_overflow(client):
    x = np.array([3e38, 2e38, 1e38], "f4")
    found = client.run(lambda x: (np.average(x, weights=x), np.nanmean(x), np.nanstd(x)), x)
    np.testing.assert_allclose(found, [14e38 / 6, 2e38, (2 / 3) ** 0.5 * 1e38], 1e-6)
    found = client.run(np.corrcoef, np.array([[1e200, 2e200, 3e200], [3e-200, 2e-200, 1e-200]]))
    np.testing.assert_allclose(found, [[1, -1], [-1, 1]])
