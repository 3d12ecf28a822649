"""Special functions of float64 arrays. The kernels' special.cuh has them for CUDA.

The client shares this package and has no SciPy, so SciPy is imported only when one is called.
"""

import math
from collections.abc import Callable
from importlib import import_module
from typing import Any

import numpy as np

# The highest orders. Each derivative of a program raises an order by 1.
MOST_POLYGAMMA_ORDER, MOST_ORDER = 100, 16
# The continued fraction for the normal distribution's tail is used from here on.
TAIL_START = 2
# B(2k) / (2k)! for k from 1 on, where B(n) is a Bernoulli number.
_BERNOULLI = [
    number / math.factorial(2 * k)
    for k, number in enumerate(
        [1 / 6, -1 / 30, 1 / 42, -1 / 30, 5 / 66, -691 / 2730, 7 / 6, -3617 / 510], 1
    )
]
# Series in 1 / x with those eight terms are exact to rounding from here on.
_ASYMPTOTIC = 12


def scipy(name: str) -> Callable[..., Any]:
    """The function of that name in scipy.special."""
    return lambda *arguments: getattr(import_module("scipy.special"), name)(*arguments)


def normal_hazard(z: Any) -> Any:
    return math.sqrt(2 / math.pi) / scipy("erfcx")(z * math.sqrt(0.5))


def tail_fraction(z: Any, level: int) -> Any:
    """`n / (z + (n + 1) / (z + ...))` for n = `level`. Further out, it needs fewer terms."""
    result = np.full(z.shape, np.nan)
    for low, high in (TAIL_START, 4), (4, 16), (16, math.inf):
        band, fraction = z[is_inside := (low <= z) & (z <= high)], 0.0
        for n in range(int((19 / low + math.sqrt(level)) ** 2) + 12, level - 1, -1):
            fraction = n / (band + fraction)
        result[is_inside] = fraction
    return result


def log_gamma(x: Any) -> Any:
    return np.where(np.isinf(x), x, scipy("gammaln")(x))


def polygamma(x: Any, order: int) -> Any:
    """SciPy's sums one term for each whole number between a negative x and 0, so this reflects."""
    if not order:
        return scipy("psi")(x)
    zeta, sign, is_negative = scipy("zeta"), (-1) ** (order + 1), x < 0
    result, low = np.where(x == np.inf, 0, zeta(order + 1, np.abs(x))), x[is_negative]
    below, above = low - np.floor(low), np.ceil(low) - low
    lattice = zeta(order + 1, below) + sign * zeta(order + 1, above)
    result[is_negative] = np.where(above == 0, np.inf, lattice - sign * zeta(order + 1, 1 - low))
    return sign * float(math.factorial(order)) * result


def _power_drops(x: Any, gap: Any, count: int) -> list[Any]:
    """`x ** -p - (x + gap) ** -p` for each p below `count`, as sums of positive terms."""
    near, far = 1 / x, 1 / (x + gap)
    drops = [0, term := near / (1 + x / gap)]
    while len(drops) < count:
        drops.append(drops[-1] * near + (term := term * far))
    return drops


def polygamma_rise(x: Any, gap: Any, order: int) -> Any:
    """`polygamma(x + gap) - polygamma(x)`, by the Euler-Maclaurin formula if both are positive."""
    result, is_positive = np.empty(x.shape), (x > 0) & (gap > 0) & (x + gap < np.inf)
    others = x[~is_positive]
    result[~is_positive] = polygamma(others + gap[~is_positive], order) - polygamma(others, order)
    x, gap, s, total = x[is_positive], gap[is_positive], order + 1, 0
    for _ in range(_ASYMPTOTIC + s):
        total, x = total + _power_drops(x, gap, s + 1)[s], x + 1
    drops = _power_drops(x, gap, s + 2 * len(_BERNOULLI))
    total = total + drops[s] / 2 + (drops[order] / order if order else np.log1p(gap / x))
    for k, number in enumerate(_BERNOULLI):
        total = total + number * math.perm(s + 2 * k, 2 * k + 1) * drops[s + 2 * k + 1]
    result[is_positive] = (-1) ** order * math.factorial(order) * total
    return result


def _stirling_rest(x: Any) -> Any:
    """What Stirling's formula leaves out of log gamma."""
    terms = [number * math.factorial(2 * k) for k, number in enumerate(_BERNOULLI)]
    return np.polyval(terms[::-1], 1 / (x * x)) / x


def log_beta(a: Any, b: Any) -> Any:
    """Large log gammas are written as Stirling's series, so that their large terms cancel."""
    small, large = np.minimum(a, b), np.maximum(a, b)
    is_pole = (small <= 0) & (small == np.floor(small))
    # The poles of two of the gamma functions may cancel.
    cancels = is_pole & (large == np.floor(large)) & (large > 0) & (small + large <= 0)
    mirrored = np.where(cancels, 1 - small - large, small)
    small, large = np.minimum(mirrored, large), np.maximum(mirrored, large)
    both, first = small + large, log_gamma(small)
    shared = _stirling_rest(large) - _stirling_rest(both) - (large - 0.5) * np.log1p(small / large)
    own = _stirling_rest(small) - small * np.log1p(large / small) + np.log(2 * np.pi / small) / 2
    own = np.where(small < _ASYMPTOTIC, first - small * (np.log(both) - 1), own)
    is_far = (large >= _ASYMPTOTIC) & (both >= _ASYMPTOTIC)
    result = np.where(is_far, shared + own, first - (log_gamma(both) - log_gamma(large)))
    result = np.where((large == np.inf) & (small > 0), -np.inf, result)
    is_infinite = (is_pole & ~cancels) | ((large <= 0) & (large == np.floor(large)))
    return np.where(is_infinite, np.inf, result)


def times_growth(scaled: Any, x: Any) -> Any:
    """`scaled * exp(|x|)`, which may be finite where the exponential is not."""
    half = np.exp(np.abs(x) / 2)
    return scaled * half * half


def bessel(name: str) -> Callable[[Any], Any]:
    return lambda x: times_growth(scipy(f"{name}e")(np.clip(x, -800, 800)), x)


def _summed(term: Any, ratio: Callable[[int], Any], most: int) -> Any:
    """The sum of a series of terms of one sign. `ratio(k)` leads from term k to the next."""
    total = term
    for k in range(most):
        total = total + (term := term * ratio(k))
        if k % 4 == 3 and not (np.abs(term) > 1e-17 * np.abs(total)).any():
            break
    return total


def i0e_derivative(x: Any, n: int) -> Any:
    """For x >= 0. Near 0 it is one of Kummer's functions. Further out it is a series in 1 / x."""
    result, rising = np.empty(x.shape), math.prod(-k - 0.5 for k in range(n))
    near, far = x[is_near := x < 25 + 2 * n], x[~is_near]
    first = rising * 2**n / math.factorial(n) * np.exp(-2 * np.where(near < 0, np.nan, near))
    result[is_near] = _summed(first, lambda k: near * ((2 * k + 1) / (k + 1) / (k + n + 1)), 300)
    first = rising / math.sqrt(2 * math.pi) * far ** (-n - 0.5)
    result[~is_near] = _summed(first, lambda k: (k + 0.5) * (k + n + 0.5) / (2 * k + 2) / far, 32)
    return result


def i0_derivative(x: Any, n: int) -> Any:
    """Near 0 it is a Taylor series. Further out it follows from the derivatives of i0e."""
    result, size, half = np.empty(x.shape), np.minimum(np.abs(x), 800), (n + 1) // 2
    near, far = size[is_near := size < 25 + 2 * n], size[~is_near]

    def ratio(k: int) -> Any:
        m = 2 * (k + half)
        return near * near * ((m + 1) / (m + 2) / (m - n + 1) / (m - n + 2))

    first = math.comb(2 * half, half) / 4**half * near ** (n % 2)
    result[is_near] = _summed(first, ratio, 300)
    scaled = sum(math.comb(n, k) * i0e_derivative(far, k) for k in range(n + 1))
    result[~is_near] = times_growth(scaled, far)
    return np.copysign(result, x) if n % 2 else result
