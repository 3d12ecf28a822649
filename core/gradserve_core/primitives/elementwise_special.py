"""The special functions: error functions, gamma functions and Bessel functions.

Where differentiating a formula would cancel, a primitive takes the order of the derivative as its
last operand, and its slope is the same primitive with the next order.
"""

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from gradserve_core.ir import Value
from gradserve_core.primitives import special_formulas as formulas
from gradserve_core.primitives.elementwise import (
    absolute,
    absorbing_multiply,
    exp,
    keep,
    less,
    log,
    select,
    sign,
)
from gradserve_core.primitives.elementwise_rules import Elementwise, Slope, elementwise
from gradserve_core.primitives.formulas import by_order
from gradserve_core.primitives.rules import flat
from gradserve_core.primitives.special_formulas import MOST_ORDER, TAIL_START, scipy

_ROOT_2, _ROOT_PI = math.sqrt(2), math.sqrt(math.pi)


def _special(
    name: str, function: Callable[..., Any], cuda: str, *slopes: Slope, **options: Any
) -> Elementwise:
    """`function` gets float64 arrays, whatever the dtype. It may need SciPy."""

    def in_double(*arrays: Any) -> Any:
        return function(*[np.asarray(each, "f8") for each in arrays]).astype(arrays[0].dtype)

    options.setdefault("work", 32)
    return elementwise(name, in_double, cuda, *slopes, folds=False, **options)


def _ordered(
    name: str, function: Callable[[Any, int], Any], most: int = MOST_ORDER, **options: Any
) -> Elementwise:
    """The derivative whose order is y."""
    primitive: Elementwise = _special(
        name,
        by_order(function, most),
        f"{name}(x, y)",
        lambda t, out, x, order: t * primitive(x, order + 1),
        flat,
        **{"work": 400, "domain": (0.5, 2), "is_step": False} | options,
    )
    return primitive


# Error functions and the normal distribution


def _in_tail(z: Value) -> tuple[Value, Value]:
    """Whether `tail_fraction` applies, and an argument for it that is harmless elsewhere."""
    is_far = less(TAIL_START, z)
    return is_far, select(is_far, z, math.inf)


def _fraction_slope(z: Value, level: Value | int) -> Value:
    return (fraction := tail_fraction(z, level)) * (fraction - tail_fraction(z, level + 1))


def _hazard_slope(t: Value, out: Value, z: Value) -> Value:
    """In the tail, the hazard is z plus the fraction, and `out - z` would cancel."""
    is_far, far = _in_tail(z)
    return t * select(is_far, _fraction_slope(far, 1) + 1, absorbing_multiply(out, out - z))


def _erfcx_slope(t: Value, out: Value, x: Value) -> Value:
    is_far, far = _in_tail(x * _ROOT_2)
    return t * select(is_far, out * tail_fraction(far, 1) * -_ROOT_2, x * out * 2 - 2 / _ROOT_PI)


def _bell(x: Value, rate: float, height: float) -> Value:
    return exp(x * x * rate) * height


erf = _special(
    "erf", scipy("erf"), "erf(x)", lambda t, out, x: t * _bell(x, -1, 2 / _ROOT_PI), work=8
)
erfc = _special(
    "erfc", scipy("erfc"), "erfc(x)", lambda t, out, x: t * _bell(x, -1, -2 / _ROOT_PI), work=12
)
ndtr = _special(
    "ndtr",
    scipy("ndtr"),
    "normcdf(x)",
    lambda t, out, x: t * _bell(x, -0.5, 1 / (_ROOT_2 * _ROOT_PI)),
    work=12,
)
erfcx = _special("erfcx", scipy("erfcx"), "scaled_erfc(x)", _erfcx_slope, domain=(-1, 3))
log_ndtr = _special(
    "log_ndtr", scipy("log_ndtr"), "log_ndtr(x)", lambda t, out, x: t * normal_hazard(-x)
)
# The standard normal distribution's density, over its probability of exceeding x.
normal_hazard: Elementwise = _special(
    "normal_hazard",
    formulas.normal_hazard,
    "normal_hazard(x)",
    _hazard_slope,
    domain=(-1, 5),
    is_step=False,
)
# y / (x + (y + 1) / (x + ...)), which is part of Laplace's continued fraction for that hazard.
tail_fraction: Elementwise = _special(
    "tail_fraction",
    by_order(formulas.tail_fraction, MOST_ORDER),
    "tail_fraction(x, y)",
    lambda t, out, z, level: t * _fraction_slope(z, level),
    flat,
    work=400,
    domain=(2.5, 5),
    is_step=False,
)


def _inverse(name: str, cuda: str, rate: float, height: float) -> Elementwise:
    def slope(t: Value, out: Value, x: Value) -> Value:
        return t * _bell(out, rate, height)

    return _special(name, scipy(name), cuda, slope, domain=(0.1, 0.9))


erfinv = _inverse("erfinv", "inverse_erf(x)", 1, _ROOT_PI / 2)
erfcinv = _inverse("erfcinv", "inverse_erfc(x)", 1, -_ROOT_PI / 2)
ndtri = _inverse("ndtri", "inverse_ndtr(x)", 0.5, _ROOT_2 * _ROOT_PI)
logit = _special(
    "logit", scipy("logit"), "logit(x)", lambda t, out, x: t / (x * (1 - x)), domain=(0.1, 0.9)
)
entr = _special(
    "entr",
    scipy("entr"),
    "entropy_term(x)",
    lambda t, out, x: keep(t * (-1 - log(x)), ~less(x, 0)),
    domain=(0.5, 2),
)

# Gamma functions

polygamma = _ordered("polygamma", formulas.polygamma, formulas.MOST_POLYGAMMA_ORDER)
gammaln = _special(
    "gammaln",
    formulas.log_gamma,
    "log_gamma(x)",
    lambda t, out, x: t * polygamma(x, 0),
    domain=(0.5, 4),
)
gamma = _special(
    "gamma",
    scipy("gamma"),
    "gamma_function(x)",
    lambda t, out, x: t * (out * polygamma(x, 0)),
    domain=(0.5, 4),
)
# polygamma(x + y) - polygamma(x), of the order z. It is accurate even if y is far smaller than x.
polygamma_rise: Elementwise = _special(
    "polygamma_rise",
    by_order(formulas.polygamma_rise, MOST_ORDER),
    "polygamma_rise(x, y, z)",
    lambda t, out, x, gap, order: t * polygamma_rise(x, gap, order + 1),
    lambda t, out, x, gap, order: t * polygamma(x + gap, order + 1),
    flat,
    work=400,
    domain=(0.5, 2),
    is_step=False,
)
betaln = _special(
    "betaln",
    formulas.log_beta,
    "log_beta(x, y)",
    lambda t, out, x, y: t * -polygamma_rise(x, y, 0),
    lambda t, out, x, y: t * -polygamma_rise(y, x, 0),
    work=100,
    domain=(0.5, 20),
)

# Modified Bessel functions


def _i1e_slope(t: Value, out: Value, x: Value) -> Value:
    return t * (i0e_derivative(absolute(x), 1) + i0e_derivative(absolute(x), 2))


i0_derivative = _ordered("i0_derivative", formulas.i0_derivative, work=1000)
i0e_derivative = _ordered("i0e_derivative", formulas.i0e_derivative, work=1000)
i0 = _special("i0", formulas.bessel("i0"), "bessel_i0(x)", lambda t, out, x: t * i1(x))
i1: Elementwise = _special(
    "i1", formulas.bessel("i1"), "bessel_i1(x)", lambda t, out, x: t * i0_derivative(x, 2)
)
i0e = _special(
    "i0e",
    scipy("i0e"),
    "bessel_i0e(x)",
    lambda t, out, x: t * (sign(x) * i0e_derivative(absolute(x), 1)),
    work=100,
)
i1e = _special("i1e", scipy("i1e"), "bessel_i1e(x)", _i1e_slope, work=200)
