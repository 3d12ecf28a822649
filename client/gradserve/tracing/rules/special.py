"""scipy.special, as steps."""

import math
import operator
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_tuple

from gradserve.tracing.rules.elementwise import floating, in_dtype
from gradserve.tracing.rules.reductions import reduction
from gradserve.tracing.steps import elementwise, lift, rule_for, step
from gradserve.tracing.values import RULES, Symbolic, Traced
from gradserve_core.errors import TraceError
from gradserve_core.primitives.special_formulas import MOST_POLYGAMMA_ORDER


def _ufunc(name: str, formula: Callable[..., Any]) -> None:
    """SciPy's ufuncs have no 16-bit loops, and compute float16 in float64."""

    def rule(*values: Any, dtype: Any = None) -> Any:
        if dtype is not None:
            values = tuple(in_dtype(each, dtype) for each in values)
        given, dtype = floating(*values)
        return formula(*(in_dtype(x, "f8") if dtype == np.float16 else x for x in given))

    RULES[f"scipy.special.{name}"] = rule


def xlogy(x: Any, y: Any) -> Any:
    """Where x is 0 and the logarithm is not finite, the result and both slopes are 0."""
    x, y = _alike(x, y)
    return x * np.log(np.where((x == 0) & _has_no_log(y, 0), 1, y))


def xlog1py(x: Any, y: Any) -> Any:
    x, y = _alike(x, y)
    return x * np.log1p(np.where((x == 0) & _has_no_log(y, -1), 0, y))


def _alike(*values: Any) -> list[Any]:
    given = floating(*values)[0]
    dtype = next(each.dtype for each in given if isinstance(each, Traced))
    return [in_dtype(each, dtype) for each in given]


def _has_no_log(y: Any, pole: int) -> Any:
    return (y == pole if y.dtype.kind == "c" else y <= pole) | np.isinf(y)


def _divergence(is_balanced: bool, x: Any, y: Any) -> Any:
    x, y = _alike(x, y)
    is_near = np.abs(x - y) < y / 2
    inside = x * np.where(is_near, np.log1p((x - y) / y), np.log(x) - np.log(y))
    edge = np.where((x == 0) & (y >= 0), y if is_balanced else np.sign(x), math.inf)
    is_inside = (x > 0) & (y > 0) | np.isnan(x) | np.isnan(y)
    return np.where(is_inside, inside - (x - y) if is_balanced else inside, edge)[()]


def _beta(a: Any, b: Any) -> Any:
    """In float64, since the exponential magnifies the logarithm's rounding."""
    dtype = _alike(a, b)[0].dtype
    a, b = in_dtype(a, "f8"), in_dtype(b, "f8")
    flips = [(x < 0) & (np.floor(x) % 2 == 1) for x in (a, b, a + b)]
    size = np.exp(betaln(a, b))
    is_negative = (flips[0] ^ flips[1] ^ flips[2]) & (size < math.inf)
    return in_dtype(np.where(is_negative, -size, size)[()], dtype)


def _in_float64(formula: Callable[..., Any]) -> Callable[..., Any]:
    """For a formula whose parts would lose float32's digits or range."""

    def rule(*values: Any) -> Any:
        if (dtype := _alike(*values)[0].dtype).kind == "c":
            raise TypeError("this function of scipy.special is not defined for complex numbers")
        return in_dtype(formula(*(in_dtype(each, "f8") for each in values))[()], dtype)

    return rule


def exprel(x: Any) -> Any:
    """Near 0 it is a series, since the quotient's derivatives would cancel there."""
    series = np.polyval([1 / math.factorial(n) for n in range(18, 0, -1)], x)
    # Past 40 the 1 is lost anyway, and the exponential alone overflows before the quotient does.
    far = np.where(x > 40, np.exp(x / 2) * (np.exp(x / 2) / x), np.expm1(x) / x)
    return np.where(np.abs(x) < 0.5, series, np.where(x == math.inf, x, far))


def log1p_ratio(x: Any) -> Any:
    """`log1p(x) / x`, which is a series near 0 for the same reason."""
    series = np.polyval([1 / n for n in range(18, 0, -1)], -x)
    return np.where(np.abs(x) < 0.05, series, np.log1p(x) / x)


def _box_cox(logarithm: Any, power: Any) -> Any:
    """It is smooth in the power through 0, where a fit often starts or ends."""
    scaled = logarithm * power
    far = np.where(power == 0, logarithm, np.expm1(scaled) / power)
    edge = np.where(scaled < 0, -1 / power, logarithm)
    near = np.where(np.abs(scaled) < 0.5, logarithm * exprel(scaled), far)
    return np.where(np.isinf(logarithm) & ~np.isnan(power), edge, near)


def _log_of_inverse_box_cox(y: Any, power: Any) -> Any:
    scaled = y * power
    far = np.where(power == 0, y, np.log1p(scaled) / power)
    return np.where(np.abs(scaled) < 0.05, y * log1p_ratio(scaled), far)


def _huber(delta: Any, r: Any) -> Any:
    loss = np.where(np.abs(r) <= delta, r / 2 * r, delta * (np.abs(r) - delta / 2))
    return np.where(delta < 0, math.inf, loss)


def _binomial(n: Any, k: Any) -> Any:
    """Whole numbers give whole results, and the rounding does not change the slopes."""
    found = 1 / (n + 1) / _beta(n - k + 1, k + 1)
    is_whole = (np.floor(n) == n) & (np.floor(k) == k)
    is_rounded = is_whole & np.isfinite(found)
    found = found + step("stop_gradient", {"x": np.where(is_rounded, np.rint(found) - found, 0)})
    is_zero = ((k < 0) & (np.floor(k) == k)) | ((k > n) & (np.floor(n - k) == n - k))
    return np.where((n < 0) & (np.floor(n) == n), math.nan, np.where(is_zero, 0, found))


def softplus(x: Any) -> Any:
    return elementwise("logaddexp", 0, x)


def _named(op: str) -> Callable[..., Any]:
    return partial(elementwise, op)


betaln, expit, gammaln = _named("betaln"), _named("sigmoid"), _named("gammaln")
log_ndtr, ndtr, ndtri = _named("log_ndtr"), _named("ndtr"), _named("ndtri")
_STEPS = "erf erfc erfcx erfinv erfcinv ndtr log_ndtr ndtri logit entr gamma gammaln betaln"
_STEPS += " i0 i1 i0e i1e expm1 log1p exp2 cbrt"
_UFUNCS: dict[str, Callable[..., Any]] = {
    **{name: _named(name) for name in _STEPS.split()},
    "psi": _named("digamma"),
    "expit": expit,
    "log_expit": lambda x: -softplus(-x),
    "xlogy": xlogy,
    "xlog1py": xlog1py,
    "rel_entr": partial(_divergence, False),
    "kl_div": partial(_divergence, True),
    "beta": _beta,
    "loggamma": lambda x: np.where(x < 0, math.nan, gammaln(x))[()],
    "exp10": lambda x: 10**x,
    "exprel": _in_float64(exprel),
    "boxcox": _in_float64(lambda x, power: _box_cox(np.log(x), power)),
    "boxcox1p": _in_float64(lambda x, power: _box_cox(np.log1p(x), power)),
    "inv_boxcox": _in_float64(lambda y, power: np.exp(_log_of_inverse_box_cox(y, power))),
    "inv_boxcox1p": _in_float64(lambda y, power: np.expm1(_log_of_inverse_box_cox(y, power))),
    "huber": _in_float64(_huber),
    "binom": _in_float64(_binomial),
}
for _name, _formula in _UFUNCS.items():
    _ufunc(_name, _formula)
RULES["scipy.special.softplus"] = lambda x: np.logaddexp(0, lift(x))
RULES[np.i0] = lambda x: elementwise("i0", x)


def _refuse_exact(name: str, exact: bool) -> None:
    if exact:
        detail = f"scipy.special.{name} cannot be traced with exact=True"
        raise TraceError(f"{detail}, whose integers have no bound; leave it out")


@rule_for("scipy.special.factorial")
def _factorial(n: Any, exact: bool = False) -> Any:
    _refuse_exact("factorial", exact)
    n = in_dtype(n, "f8")
    return np.where(n < 0, 0, elementwise("gamma", n + 1))[()]


@rule_for("scipy.special.comb")
def _comb(N: Any, k: Any, *, exact: bool = False, repetition: bool = False) -> Any:  # noqa: N803
    _refuse_exact("comb", exact)
    n, k = _alike(lift(N), lift(k))
    top = n + k - 1 if repetition else n
    found = np.where((k <= top) & (k >= 0), _UFUNCS["binom"](top, k), 0)
    return (np.where((k == 0) & (n >= 0), 1, found) if repetition else found)[()]


@rule_for("scipy.special.polygamma")
def _polygamma(n: Any, x: Any) -> Traced:
    if not isinstance(n, Symbolic):
        if not np.isin(n, np.arange(MOST_POLYGAMMA_ORDER + 1)).all():
            wanted = f"whole numbers n from 0 to {MOST_POLYGAMMA_ORDER}"
            raise TraceError(f"scipy.special.polygamma can be traced only for {wanted}")
        n = np.asarray(n, np.int64) if np.ndim(n) else int(n)
    x = lift(x)
    x = x if x.dtype.kind == "c" else in_dtype(x, "f8")
    return step("polygamma", {"n": n if type(n) is int else lift(n), "x": x}).as_array()


@rule_for("scipy.special.multigammaln")
def _multigammaln(a: Any, d: Any) -> Any:
    """Where SciPy would refuse an element of `a` for being too small, the result is NaN."""
    if np.ndim(d) or d != int(d) or d < 1:
        raise ValueError("multigammaln's d must be a positive integer")
    a = in_dtype(floating(a)[0][0], "f8")
    total = np.sum(gammaln(a[..., None] - np.arange(d) / 2), -1) + d * (d - 1) / 4 * math.log(
        math.pi
    )
    return np.where(a > (d - 1) / 2, total, math.nan)[()]


def _along_lanes(op: str, x: Any, axis: Any = None) -> Any:
    x = lift(x)
    if axis is None or (not x.ndim and axis in (0, -1)):
        axis = range(x.ndim)
    axes = normalize_axis_tuple(axis, x.ndim)
    if len(axes) == 1:
        return step(op, {"x": x}, axis=operator.index(axes[0]))
    kept = x.ndim - len(axes)
    moved: Any = np.moveaxis(x, axes, range(kept, x.ndim))
    rows = moved.reshape(*moved.shape[:kept], math.prod(moved.shape[kept:]))
    found = step(op, {"x": rows}, axis=-1).reshape(moved.shape)
    return np.moveaxis(found, range(kept, x.ndim), axes)


RULES["scipy.special.softmax"] = lambda x, axis=None: _along_lanes("softmax", x, axis)
RULES["scipy.special.log_softmax"] = lambda x, axis=None: _along_lanes("log_softmax", x, axis)


@rule_for("scipy.special.logsumexp")
def _logsumexp(
    a: Any, axis: Any = None, b: Any = None, keepdims: bool = False, return_sign: bool = False
) -> Any:
    if b is None and not return_sign and (a := lift(a)).dtype.kind != "c":
        return reduction("logsumexp", a if a.ndim else a[None], axis, keepdims)
    given = (a, 1 if b is None else b)
    dtype, (a, b) = floating(*given)[1], _alike(*given)
    shape = np.broadcast_shapes(a.shape, b.shape, (1,))
    a, b = np.broadcast_to(a, shape), np.broadcast_to(b, shape)
    counted = step("stop_gradient", {"x": np.where(b == 0, -math.inf, np.real(a))})
    top: Any = reduction("amax" if a.size else "sum", counted, axis, True)
    top = np.where(np.isfinite(top), top, 0)
    # A term with a weight of 0 still has a slope in that weight, unless the slope would overflow.
    fits = np.real(shifted := a - top) < math.log(np.finfo(a.dtype).max)
    total = np.sum(
        b * np.exp(np.where(fits | (b != 0), shifted, -math.inf)), axis, keepdims=keepdims
    )
    logarithm = np.where(total == 0, -math.inf, np.log(np.abs(total) if return_sign else total))
    result = logarithm + top.reshape(total.shape)
    if return_sign:
        return in_dtype(result, np.real(np.empty(0, dtype)).dtype), in_dtype(np.sign(total), dtype)
    return in_dtype(result, dtype)
