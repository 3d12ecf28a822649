"""scipy.stats' distributions, against SciPy, and against mpmath where SciPy is not accurate."""

import mpmath as mp
import numpy as np
import pytest

from function_checks import assert_same, check_function, results_of
from gradserve import TraceError, grad
from gradserve.scipy import stats
from gradserve.tracing.values import RULES

INF, NAN = np.inf, np.nan
SHAPES = {"lognorm": 1, "t": 1, "gamma": 1, "chi2": 1, "beta": 2, "weibull_min": 1, "pareto": 1}
SHAPES |= dict.fromkeys(["norm", "halfnorm", "cauchy", "halfcauchy", "laplace", "logistic"], 0)
SHAPES |= {"uniform": 0, "expon": 0, "gumbel_r": 0, "invgamma": 1}
DISCRETE = {"poisson": "p", "bernoulli": "p", "geom": "p", "binom": "np", "nbinom": "np"}
X, UNIT = np.array([[-0.9, 0.6, 1.3], [1.7, 4.1, 0.9]]), np.array([0.2, 0.55, 0.9])
COUNTS, SIZES = np.array([[0, 1, 3], [7, -1, 2]]), np.array([0.7, 1.6, 3.2])
COV = np.array([[2, 0.3, -0.4], [0.3, 1, 0.2], [-0.4, 0.2, 1.5]])


def methods_of(name):
    keys = (key.split(".") for key in RULES if str(key).startswith(f"scipy.stats.{name}."))
    return {key[-1]: getattr(getattr(stats, name), key[-1]) for key in keys}


def continuous(name):
    def function(x, q, a, loc, scale):
        shapes = [a, a[::-1]][: SHAPES[name]]
        return [
            method(q if title in ("ppf", "isf") else x, *shapes, loc, scale=scale)
            for title, method in methods_of(name).items()
        ]

    return function


def discrete(name):
    def function(k, n, p):
        shapes = [{"n": n, "p": p}[letter] for letter in DISCRETE[name]]
        return [method(k + 2, *shapes, loc=2) for method in methods_of(name).values()]

    return function


def multivariate(x, mean, cov):
    logpdf, cov = stats.multivariate_normal.logpdf, (cov + cov.T) / 2
    full = logpdf(x, mean, cov), logpdf(x[0], cov=cov), logpdf(x[None], mean, cov)
    simple = logpdf(x, mean, cov[0, 0]), logpdf(x, mean, mean**2), logpdf(x[0], mean[0], 2.0)
    return full, simple, stats.multivariate_normal.pdf(x, mean, cov)


CASES = {name: (continuous(name), X, UNIT, SIZES, UNIT / 2, np.array(1.4)) for name in SHAPES}
CASES |= {name: (discrete(name), COUNTS, np.array([5, 1, 4]), UNIT) for name in DISCRETE}
CASES["multivariate_normal"] = (multivariate, X, SIZES, COV)
CASES["dirichlet"] = (
    lambda x, a: (
        stats.dirichlet.logpdf(x / x.sum(), a),
        stats.dirichlet(a).pdf(x[:2] / 2),
        stats.dirichlet.logpdf(np.outer(x[:2], x) / 2, a),
    ),
    UNIT,
    SIZES,
)
CASES["keywords"] = (
    lambda x, n: (stats.t.logpdf(x, df=n), stats.nbinom.pmf(3, p=0.3, n=n)),
    X,
    SIZES,
)


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize("name", CASES)
def test_against_scipy(client, name):
    check_function(client, *CASES[name])


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize("name", [*SHAPES, *DISCRETE])
def test_the_ends_of_the_support_and_invalid_parameters(client, name):
    x = np.array([-INF, -1, 0, 0.5, 1, 2, 5, NAN])[:, None, None]
    # SciPy's Gumbel density is NaN at -inf, where it should be 0.
    x = x[1:] if name == "gumbel_r" else x
    if name in SHAPES:
        shapes, scales = np.array([-1, 0, 0.5, 1, 2, NAN]), np.array([[1], [0], [-2]])
        function, given = continuous(name), (x, x, shapes, np.array(0), scales)
    else:
        sizes, chances = np.array([[-1], [2.5], [1], [5]]), np.array([-0.1, 0, 0.3, 1, 1.1, NAN])
        function, given = discrete(name), (x, sizes, chances)
    assert_same(client.run(function, *given), results_of(function, *given))


def test_points_outside_the_support_add_nothing_to_the_gradient(client):
    def total(a, x):
        terms = stats.gamma.logpdf(x, a, scale=a), stats.lognorm.logpdf(x, a)
        terms += stats.beta.pdf(x, a, a), stats.poisson.logpmf(x - 0.5, a)
        terms += stats.weibull_min.pdf(x, a), stats.expon.sf(x, scale=a)
        return sum(np.sum(each) for each in terms)

    by_a, by_x = client.run(grad(total, (0, 1)), np.array(2.5), np.array([-INF, -3, INF]))
    assert (by_a, *by_x) == (0, 0, 0, 0)


def test_an_infinite_bound_leaves_the_gradient_finite(client):
    def function(scale):
        return np.log(np.diff(stats.norm.cdf(np.array([-INF, 1, INF]), 0, scale)))[0]

    assert client.run(grad(function), np.array(1.0)) == pytest.approx(-mp.npdf(1) / mp.ncdf(1))


def mp_student(x, df):
    scaling = mp.log(mp.beta(df / 2, 0.5)) + mp.log(df) / 2
    return -(df + 1) / 2 * mp.log1p(mp.mpf(x) ** 2 / df) - scaling


@pytest.mark.parametrize(
    ("ours", "theirs", "at"),
    [
        (lambda x: stats.t.logpdf(x, 3), lambda x: mp_student(x, mp.mpf(3)), 1e200),
        (lambda df: stats.t.logpdf(2, df), lambda df: mp_student(2, df), 1e5),
        (stats.norm.logsf, lambda x: mp.log(mp.ncdf(-x)), 1e6),
        (stats.expon.logcdf, lambda x: mp.log1p(-mp.exp(-x)), 100.0),
        (stats.logistic.logpdf, lambda x: -x - 2 * mp.log1p(mp.exp(-x)), -900.0),
        (
            lambda p: stats.binom.logpmf(3, 10**12, p),
            lambda p: mp.log(mp.binomial(10**12, 3) * p**3 * (1 - p) ** (10**12 - 3)),
            1e-12,
        ),
    ],
)
def test_far_from_the_middle(client, ours, theirs, at):
    found = client.run(lambda x: (ours(x), grad(ours)(x)), np.array(at))
    with mp.workdps(80):
        expected = [float(mp.diff(theirs, mp.mpf(at), n, h=at * mp.mpf(1e-25))) for n in (0, 1)]
    np.testing.assert_allclose(found, expected, 1e-9)


def test_refusals(client):
    with pytest.raises(TraceError, match="allow_singular"):
        client.run(lambda x: stats.multivariate_normal.logpdf(x, SIZES, COV, True), X)
    with pytest.raises(TypeError, match=r"scipy\.stats\.gamma\.logpdf.*missing.*'a'"):
        client.run(stats.gamma.logpdf, X)
