"""The formulas of scipy.stats' distributions."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from gradserve.tracing.rules.distributions import Formula, define, in_float64
from gradserve.tracing.rules.special import (
    betaln,
    expit,
    gammaln,
    log_ndtr,
    ndtr,
    ndtri,
    softplus,
    xlog1py,
    xlogy,
)
from gradserve.tracing.steps import elementwise, rule_for
from gradserve.tracing.values import RULES
from gradserve_core.errors import TraceError

_LINE, _HALF_LINE, _UNIT = (-math.inf, math.inf), (0, math.inf), (0, 1)
_LOG_2, _LOG_ROOT_TWO_PI = math.log(2), math.log(2 * math.pi) / 2


def _log1p_square(x: Any) -> Any:
    """`log(1 + x ** 2)`, even where the square would overflow."""
    return np.where(np.abs(x) < 1e9, np.log1p(x * x), np.log(np.abs(x)) * 2)


def _log_one_minus_exp(x: Any) -> Any:
    return np.where(x > -_LOG_2, np.log(-np.expm1(x)), np.log1p(-np.exp(x)))


def _symmetric(cdf: Formula, logcdf: Formula, ppf: Formula) -> dict[str, Any]:
    mirrored = {"sf": lambda z: cdf(-z), "logsf": lambda z: logcdf(-z), "isf": lambda q: -ppf(q)}
    return {"cdf": cdf, "logcdf": logcdf, "ppf": ppf, **mirrored}


def _of_hazard(hazard: Formula, inverse: Formula) -> dict[str, Any]:
    """The methods of a distribution with that cumulative hazard."""
    return {
        "cdf": lambda *x: -np.expm1(-hazard(*x)),
        "sf": lambda *x: np.exp(-hazard(*x)),
        "logcdf": lambda *x: _log_one_minus_exp(-hazard(*x)),
        "logsf": lambda *x: -hazard(*x),
        "ppf": lambda q, *shapes: inverse(-np.log1p(-q), *shapes),
        "isf": lambda q, *shapes: inverse(-np.log(q), *shapes),
    }


def _reflected(methods: dict[str, Any]) -> dict[str, Any]:
    """Each method changes places with that of the other tail."""
    pairs = [("cdf", "sf"), ("logcdf", "logsf"), ("ppf", "isf")]
    return {one: methods[other] for pair in pairs for one, other in (pair, pair[::-1])}


def _normal(z: Any) -> Any:
    return z * -0.5 * z - _LOG_ROOT_TWO_PI


def _student(z: Any, df: Any) -> Any:
    scaling = betaln(df / 2, 0.5) + np.log(df) / 2
    found = (df + 1) * -0.5 * _log1p_square(z / np.sqrt(df)) - scaling
    return np.where(df == math.inf, _normal(z), found)


def _gamma(z: Any, a: Any) -> Any:
    return xlogy(a - 1, z) - z - gammaln(a)


def _lognormal(z: Any, s: Any) -> Any:
    logarithm = np.log(z)
    return np.where(z == 0, -math.inf, _normal(logarithm / s) - logarithm - np.log(s))


def _lognormal_method(name: str) -> Formula:
    normal: Callable[[Any], Any] = _NORMAL[name]
    if name in ("ppf", "isf"):
        return lambda q, s: np.exp(normal(q) * s)
    return lambda z, s: normal(np.log(z) / s)


def _logistic(z: Any) -> Any:
    return -softplus(z) - softplus(-z)


def _binomial(k: Any, n: Any, p: Any) -> Any:
    ways = np.where((k == 0) | (k == n), 0, -np.log1p(n) - betaln(n - k + 1, k + 1))
    return ways + xlogy(k, p) + xlog1py(n - k, -p)


def _negative_binomial(k: Any, n: Any, p: Any) -> Any:
    ways = np.where(k == 0, 0, -np.log(k) - betaln(n, k))
    return ways + n * np.log(p) + xlog1py(k, -p)


def _is_probability(p: Any) -> Any:
    return (p >= 0) & (p <= 1)


_NORMAL = _symmetric(ndtr, log_ndtr, ndtri)
_LOGISTIC = _symmetric(expit, lambda z: -softplus(-z), lambda q: elementwise("logit", q))
_LAPLACE = _symmetric(
    lambda z: np.where(z < 0, np.exp(z) / 2, 1 - np.exp(-z) / 2),
    lambda z: np.where(z < 0, z - _LOG_2, np.log1p(np.exp(-z) / -2)),
    lambda q: np.where(q < 0.5, np.log(2 * q), -np.log(2 * (1 - q))),
)

define("norm", "", _LINE, logpdf=_normal, **_NORMAL)
define("lognorm", "s", _HALF_LINE, logpdf=_lognormal, **{x: _lognormal_method(x) for x in _NORMAL})
define("halfnorm", "", _HALF_LINE, logpdf=lambda z: _normal(z) + _LOG_2)
define("t", "df", _LINE, logpdf=_student)
define("cauchy", "", _LINE, logpdf=lambda z: -math.log(math.pi) - _log1p_square(z))
define("halfcauchy", "", _HALF_LINE, logpdf=lambda z: math.log(2 / math.pi) - _log1p_square(z))
define("laplace", "", _LINE, logpdf=lambda z: -_LOG_2 - np.abs(z), **_LAPLACE)
define(
    "gumbel_r",
    "",
    _LINE,
    logpdf=lambda z: -z - np.exp(-z),
    **_reflected(_of_hazard(lambda z: np.exp(-z), lambda hazard: -np.log(hazard))),
)
define("logistic", "", _LINE, logpdf=_logistic, **_LOGISTIC)
define(
    "uniform",
    "",
    _UNIT,
    logpdf=lambda z: 0.0,
    cdf=lambda z: z,
    sf=lambda z: 1 - z,
    logcdf=np.log,
    logsf=lambda z: np.log1p(-z),
    ppf=lambda q: q,
    isf=lambda q: 1 - q,
)
define(
    "invgamma",
    "a",
    _HALF_LINE,
    logpdf=lambda z, a: np.where(z == 0, -math.inf, -(a + 1) * np.log(z) - 1 / z - gammaln(a)),
)
define("gamma", "a", _HALF_LINE, logpdf=_gamma)
define("chi2", "df", _HALF_LINE, logpdf=lambda z, df: _gamma(z / 2, df / 2) - _LOG_2)
define(
    "beta",
    "a b",
    _UNIT,
    logpdf=lambda z, a, b: xlogy(a - 1, z) + xlog1py(b - 1, -z) - betaln(a, b),
)
define("expon", "", _HALF_LINE, logpdf=np.negative, **_of_hazard(lambda z: z, lambda h: h))
define(
    "weibull_min",
    "c",
    _HALF_LINE,
    logpdf=lambda z, c: np.log(c) + xlogy(c - 1, z) - z**c,
    **_of_hazard(np.power, lambda hazard, c: hazard ** (1 / c)),
)
define(
    "pareto",
    "b",
    (1, math.inf),
    logpdf=lambda z, b: np.log(b) - (b + 1) * np.log(z),
    **_of_hazard(lambda z, b: b * np.log(z), lambda hazard, b: np.exp(hazard / b)),
)

define(
    "poisson",
    "mu",
    _HALF_LINE,
    lambda mu: mu >= 0,
    logpmf=lambda k, mu: xlogy(k, mu) - mu - gammaln(k + 1),
)
define(
    "bernoulli", "p", _UNIT, _is_probability, logpmf=lambda k, p: xlogy(k, p) + xlog1py(1 - k, -p)
)
define(
    "binom",
    "n p",
    lambda n, p: (0, n),
    lambda n, p: (n >= 0) & (np.floor(n) == n) & _is_probability(p),
    logpmf=_binomial,
)
define(
    "nbinom",
    "n p",
    _HALF_LINE,
    lambda n, p: (n > 0) & (p > 0) & (p <= 1),
    logpmf=_negative_binomial,
)
define(
    "geom",
    "p",
    (1, math.inf),
    lambda p: (p > 0) & (p <= 1),
    logpmf=lambda k, p: xlog1py(k - 1, -p) + np.log(p),
)


@rule_for("scipy.stats.multivariate_normal.logpdf")
def _multivariate_normal(
    x: Any, mean: Any = None, cov: Any = 1, allow_singular: bool = False
) -> Any:
    """As in SciPy, `cov` may be one variance or a vector of them, and the result is squeezed."""
    title = "scipy.stats.multivariate_normal"
    if allow_singular:
        detail = f"{title} cannot be traced with allow_singular=True"
        raise TraceError(f"{detail}; add a small multiple of np.eye to cov")
    x, cov = in_float64(title, x), in_float64(title, 1 if cov is None else cov)
    if mean is None:
        mean = np.zeros(len(cov) if cov.ndim == 2 else 1)
    size = (mean := in_float64(title, mean)).size
    if size == 1:
        mean, cov = mean.reshape(1), cov.reshape(()) if cov.size == 1 else cov
        x = x[..., None] if x.ndim < 2 else x
    if mean.ndim != 1 or cov.shape != (size,) * min(2, cov.ndim):
        raise ValueError(f"{title}'s mean has shape {mean.shape}, but its cov has {cov.shape}")
    gaps = x - mean
    if cov.ndim < 2:
        deviations = np.broadcast_to(np.sqrt(cov), mean.shape)
        whitened = gaps / deviations
    else:
        factor, rows = np.linalg.cholesky(cov), gaps.reshape(math.prod(gaps.shape[:-1]), size)
        solved = RULES["scipy.linalg.solve_triangular"](factor, rows.T, lower=True)
        deviations, whitened = np.diagonal(factor), solved.T.reshape(gaps.shape)
    scaling = np.sum(np.log(deviations)) + size * _LOG_ROOT_TWO_PI
    return np.squeeze(np.sum(whitened * whitened, -1) * -0.5 - scaling)[()]


@rule_for("scipy.stats.multivariate_normal.pdf")
def _multivariate_pdf(x: Any, mean: Any = None, cov: Any = 1, allow_singular: bool = False) -> Any:
    return np.exp(_multivariate_normal(x, mean, cov, allow_singular))


def _is_one(total: Any) -> Any:
    # This is loose enough for shares that were made in float32.
    return np.abs(total - 1) < 1e-6


@rule_for("scipy.stats.dirichlet.logpdf")
def _dirichlet(x: Any, alpha: Any) -> Any:
    """As in SciPy, the shares lie along the first axis. What SciPy would refuse gives NaN."""
    title = "scipy.stats.dirichlet"
    x, alpha = in_float64(title, x), in_float64(title, alpha)
    if alpha.ndim != 1 or x.ndim not in (1, 2) or len(alpha) - len(x) not in (0, 1):
        raise ValueError(f"{title}'s alpha has shape {alpha.shape}, but its x has {x.shape}")
    if len(x) < len(alpha):
        x = np.concatenate([x, 1 - np.sum(x, 0, keepdims=True)])
    found = np.sum(xlogy(alpha - 1, x.T), -1) + gammaln(np.sum(alpha)) - np.sum(gammaln(alpha))
    is_valid = np.all(alpha > 0) & np.all(x >= 0, 0) & _is_one(np.sum(x, 0))
    return np.squeeze(np.where(is_valid, found, math.nan))[()]


RULES["scipy.stats.dirichlet.pdf"] = lambda x, alpha: np.exp(_dirichlet(x, alpha))
