"""NumPy's polynomials, in terms of other rules."""

import operator
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
from numpy.polynomial import chebyshev, hermite, hermite_e, laguerre, legendre, polynomial

from gradserve.tracing.rules.reductions import floating, widened
from gradserve.tracing.steps import lift, rule_for
from gradserve.tracing.values import RULES
from gradserve_core.errors import TraceError


@rule_for(np.polyfit)
def _polyfit(
    x: Any, y: Any, deg: int, rcond: Any = None, full: bool = False, w: Any = None, cov: Any = False
) -> Any:
    """It computes in float64, as NumPy does."""
    if full or cov:
        detail = "np.polyfit cannot be traced with full or cov"
        raise TraceError(f"{detail}; use np.linalg.lstsq(np.vander(x, deg + 1), y)")
    if deg < 0:
        raise ValueError("np.polyfit needs a degree of 0 or more")
    x, y = lift(x), widened(y)
    if x.ndim != 1 or not x.size or y.ndim > 2 or y.shape[:1] != x.shape:
        raise TypeError(f"np.polyfit needs a row of y for each x, not {y.shape} for {x.shape}")
    rcond = len(x) * float(np.finfo(floating(x.dtype)).eps) if rcond is None else rcond
    powers: Any = np.vander(widened(x), int(deg) + 1)
    if w is not None:
        if (w := widened(w)).shape != x.shape:
            raise TypeError(f"np.polyfit needs a weight for each x, not {w.shape} for {x.shape}")
        powers, y = powers * w[:, None], (y.T * w).T
    # The columns are scaled alike, so that the cutoff does not drop the low powers of a large x.
    scales = np.linalg.vector_norm(powers, axis=0)
    return (np.linalg.lstsq(powers / scales, y, rcond)[0].T / scales).T.copy()


@rule_for(np.polyder)
def _polyder(p: Any, m: int = 1) -> Any:
    if m < 0:
        raise ValueError("np.polyder needs an order of 0 or more")
    p = lift(p)
    for _ in range(m):
        p = p[:-1] * np.arange(len(p) - 1, 0, -1)
    return p


@rule_for(np.polyint)
def _polyint(p: Any, m: int = 1, k: Any = None) -> Any:
    constants = np.atleast_1d(0.0 if k is None else k)
    if m < 0 or 1 != len(constants) < m:
        raise ValueError("np.polyint needs an order of 0 or more, and one constant or one for each")
    p = lift(p)
    for turn in range(m):
        p = np.append(p / np.arange(len(p), 0, -1), constants[turn % len(constants)])
    return p


def _termwise(combine: Callable[[Any, Any], Any], a1: Any, a2: Any) -> Any:
    both: list[Any] = [np.atleast_1d(lift(each)) for each in (a1, a2)]
    length = max(map(len, both))
    return combine(*(np.pad(each, (length - len(each), 0)) for each in both))


RULES[np.polyadd] = partial(_termwise, operator.add)
RULES[np.polysub] = partial(_termwise, operator.sub)


def _series(
    recurrence: Callable[[int, Any], tuple[Any, float]], x: Any, c: Any, tensor: bool = True
) -> Any:
    """Clenshaw's sum. For `(a, b) = recurrence(n, x)`, `P[n + 1]` is `a * P[n] - b * P[n - 1]`."""
    c = np.atleast_1d(lift(c))
    c = c.astype(floating(c.dtype), copy=False)
    x = np.asarray(x) if isinstance(x, list | tuple) else x
    if tensor:
        c = c.reshape(c.shape + (1,) * np.ndim(x))
    total, later = c[-1] + np.zeros_like(c[-1]) * np.isnan(x), None
    total = total.astype(np.result_type(total, x), copy=False)
    x = lift(x).astype(total.dtype, copy=False)
    for n in reversed(range(len(c) - 1)):
        found, b = c[n] + recurrence(n, x)[0] * total, recurrence(n + 1, 0)[1]
        total, later = found - b * later if b and later is not None else found, total
    return total


_RECURRENCES: dict[object, Callable[[int, Any], tuple[Any, float]]] = {
    polynomial.polyval: lambda n, x: (x, 0),
    chebyshev.chebval: lambda n, x: (2 * x if n else x, 1),
    legendre.legval: lambda n, x: ((2 * n + 1) / (n + 1) * x, n / (n + 1)),
    laguerre.lagval: lambda n, x: ((2 * n + 1 - x) / (n + 1), n / (n + 1)),
    hermite.hermval: lambda n, x: (2 * x, 2 * n),
    hermite_e.hermeval: lambda n, x: (x, n),
}
RULES.update({key: partial(_series, each) for key, each in _RECURRENCES.items()})
