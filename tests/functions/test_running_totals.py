"""Cumulative functions, segmented scans and first-order filters, against NumPy and SciPy."""

import itertools

import numpy as np
import pytest
from gradserve.scipy.signal import lfilter
from scipy.special import softmax

from function_checks import assert_same, check_function, results_of
from gradserve import grad, hessian, jvp
from gradserve.functions import cumprod, cumsum, linear_recurrence

RNG = np.random.default_rng(0)
X, Y = RNG.normal(size=(2, 3, 7))
GAPS = np.where(RNG.random(X.shape) < 0.3, np.nan, 0)
STARTS = np.array([False, False, True, True, False, False, True])
FLAGS = [False, True]
OPTIONS = [{"exclusive": a, "reverse": b} for a, b in itertools.product(FLAGS, FLAGS)]
UFUNCS = [np.add, np.multiply, np.maximum, np.minimum, np.logaddexp]


def segmented(x, y, starts):
    found = [f(x, 1, starts=starts, **each) for f in (cumsum, cumprod) for each in OPTIONS]
    return found + [linear_recurrence(x, y, 1, flag, starts=starts) for flag in FLAGS]


def segment_by_segment(x, y, starts):
    parts = zip(*(np.split(each, np.flatnonzero(starts), 1) for each in (x, y)), strict=True)
    return [np.hstack(each) for each in zip(*(segmented(*x, None) for x in parts), strict=True)]


CASES = {
    "accumulate": (
        lambda x: (
            [ufunc.accumulate(x, axis) for ufunc in UFUNCS for axis in (0, -1)],
            np.logical_or.accumulate(x > 0),
            np.logical_and.accumulate(x > 0, 1),
        ),
        X,
    ),
    "cumulative": (
        lambda x: (
            np.cumsum(x),
            np.cumprod(x, 1),
            np.cumulative_sum(x, axis=1, include_initial=True),
            np.cumulative_prod(x[0], include_initial=True),
            np.nancumsum(x + GAPS, 0),
            np.nancumprod(x + GAPS),
        ),
        X,
    ),
    "segments": (segmented, X, Y, STARTS),
    "flat segments": (lambda x, starts: cumsum(x, None, starts=starts), X, Y > 0),
    "lfilter of higher orders": (
        lambda x, c: (
            lfilter([1, c[0]], [2, c[1], c[2]], x),
            lfilter(c[:2], [3, *c[:5]], x, axis=0, zi=np.ones((5, 7)) * c[1]),
            lfilter(c[:5], [3, 1, c[0]], x[0], zi=c[:4]),
        ),
        X,
        Y[0],
    ),
    "lfilter": (
        lambda x, c: (
            lfilter([1 - c[0]], [1, -c[0]], x),
            lfilter(c[:5], c[5:], x, axis=0, zi=np.ones((4, 7)) * c[1]),
            lfilter([1.0], [2, 1], x[0], zi=c[:1]),
            lfilter(c[:3], 2.0, x),
        ),
        X,
        Y[0],
    ),
}


@pytest.mark.parametrize("name", CASES)
def test_against_numpy(client, name):
    check_function(client, *CASES[name])


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize("dtype", ["float32", "float64", "int64"])
@pytest.mark.parametrize("length", [7, 20_000])
def test_a_nan_stays_in_its_segment(client, length, dtype):
    starts = np.resize(STARTS, length) & (np.arange(length) % 1000 < 7)
    x, y = RNG.uniform(0.99, 1.01, (2, 3, length)).astype(dtype)
    if dtype == "int64":
        x = x * 2 + 1
    else:
        x[0, 3], x[1, 1] = np.nan, np.inf
    # The references work in float64, as the server does.
    wide = [each.astype("f8" if dtype == "float32" else dtype) for each in (x, y)]
    expected = segment_by_segment(*wide, starts)
    assert_same(segmented(*wide, starts)[:8], expected[:8])
    with client.put(x) as resident:
        found = client.run(segmented, resident, y, starts)
    for one, other in zip(found[: 8 if dtype == "int64" else 10], expected, strict=False):
        np.testing.assert_allclose(one, other, 1e-6)


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_a_nan_stays_in_its_segment_in_derivatives(client, dtype):
    def derivatives(x):
        def total(x):
            return sum(np.sum(each**2) for each in segmented(x, x * 2, STARTS))

        return jvp(grad(total), (x,), (np.ones_like(X, dtype),))

    spoilt = X.astype(dtype)
    spoilt[0, 4], spoilt[1, 3] = np.nan, np.inf
    for one, other in zip(*(client.run(derivatives, x) for x in (spoilt, X)), strict=True):
        np.testing.assert_allclose(one[:, [0, 1, 2, 6]], other[:, [0, 1, 2, 6]], 1e-4)


@pytest.mark.parametrize("dtype", ["float32", "float64", "int64"])
@pytest.mark.parametrize("shape", [(50, 9), (3, 3000), (1, 300_000), (2000, 40)])
def test_running_extremes_of_long_lanes(client, shape, dtype):
    def extremes(x):
        return [each.accumulate(x, axis) for each in (np.maximum, np.minimum) for axis in (0, 1)]

    x = (RNG.normal(size=shape).cumsum(1) * 100).astype(dtype)
    if dtype != "int64":
        x[0, 0], x[-1, -5] = -np.inf, np.nan
    with client.put(x) as resident:
        assert_same(client.run(extremes, resident), results_of(extremes, x))


def test_a_running_maximum_gives_its_gradient_to_the_last_of_equals(client):
    x = np.array([1.0, 0, 1, 4, 0, 4])
    found = client.run(grad(lambda x: np.sum(np.maximum.accumulate(np.sqrt(x)))), x)
    np.testing.assert_array_equal(found, [1, 0, 0.5, 0.5, 0, 0.25])


def test_a_record_that_was_beaten_has_a_gradient_of_zero(client):
    found = client.run(grad(lambda x: np.maximum.accumulate(np.sqrt(x))[-1]), np.array([0.0, 4]))
    np.testing.assert_array_equal(found, [0, 0.25])


@pytest.mark.parametrize(
    "x",
    [[-np.inf, -np.inf, 1, -np.inf, 2], [1e300, 1e300, 1e300], [-1e4, 0, -50, 1e4, 1e4 + 1]],
)
def test_logaddexp_accumulate_at_the_edges(client, x):
    def total(x):
        found = np.logaddexp.accumulate(x)
        return np.sum(np.where(found > -np.inf, found, 0))

    x = np.array(x)
    shares = [
        softmax(np.where(np.arange(len(x)) <= n, x, -np.inf))
        for n in range(len(x))
        if x[: n + 1].max() > -np.inf
    ]
    found = client.run(lambda x: (np.logaddexp.accumulate(x), grad(total)(x), hessian(total)(x)), x)
    np.testing.assert_allclose(found[0], np.logaddexp.accumulate(x), 1e-14)
    np.testing.assert_allclose(found[1], sum(shares), 1e-14)
    curvature = sum(np.diag(each) - np.outer(each, each) for each in shares)
    np.testing.assert_allclose(found[2], curvature, 1e-13, 1e-15)


def test_unsigned_integers_accumulate_as_uint64(client):
    def totals(x):
        return np.cumsum(x), np.cumprod(x), np.add.reduceat(x, [0, 1]), np.cumsum(x, dtype="u1")

    x = np.array([255, 254, 253], "u1")
    with client.put(x) as resident:
        assert_same(client.run(totals, resident), results_of(totals, x))


@pytest.mark.parametrize(
    ("function", "error", "words"),
    [
        (lambda x: cumsum(x, 1, starts=[0, 3]), TypeError, "mask"),
        (lambda x: cumsum(x[0], 0, starts=x > 0), ValueError, "broadcast"),
        (lambda x: np.maximum.accumulate(x[0, 0]), TypeError, "scalar"),
    ],
)
def test_what_cannot_be_traced_says_why(client, function, error, words):
    with pytest.raises(error, match=words):
        client.run(function, X)
