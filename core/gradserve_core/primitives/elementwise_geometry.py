"""Circular and hyperbolic functions, their inverses, and the rest of NumPy's smooth functions."""

import math

import numpy as np

from gradserve_core.ir import Value, constant
from gradserve_core.primitives import formulas
from gradserve_core.primitives.elementwise import (
    convert,
    keep,
    not_equal,
    share,
    sigmoid_derivative,
    sqrt,
)
from gradserve_core.primitives.elementwise_rules import Elementwise, Slope, elementwise
from gradserve_core.primitives.rules import flat

_LOG_2 = math.log(2)


def _analytic(
    function: np.ufunc, slope: Slope, domain: tuple[float, float] = (-2, 2)
) -> Elementwise:
    cuda = function.__name__.replace("arc", "a") + "(x)"
    return elementwise(function.__name__, function, cuda, slope, kinds="fc", work=6, domain=domain)


def _times_i(x: Value, factor: float) -> Value:
    return x * constant((), x.dtype, complex(0, factor))


def _tan_slope(t: Value, out: Value, x: Value) -> Value:
    """Away from the real axis, `1 + tan(x) ** 2` would round to 0."""
    is_complex = x.dtype.kind == "c"
    return t * (sigmoid_derivative(_times_i(x, 2)) * 4 if is_complex else out * out + 1)


def _arcsinh_slope(t: Value, out: Value, x: Value) -> Value:
    return t / (sqrt(one_minus_square(_times_i(x, 1))) if x.dtype.kind == "c" else hypot(x, 1))


def _arctan_slope(t: Value, out: Value, x: Value) -> Value:
    if x.dtype.kind == "c":
        return t / one_minus_square(_times_i(x, 1))
    return t / hypot(x, 1) / hypot(x, 1)


def _per_radius(t: Value, x: Value, y: Value) -> Value:
    """At the origin it is 0, as the slope of abs is."""
    return keep(t / (radius := hypot(x, y)), not_equal(radius, 0))


# Its value is accurate near 1 and -1, and its slope is accurate near 0.
one_minus_square = elementwise(
    "one_minus_square",
    lambda x: (1 - x) * (1 + x),
    "one_minus_square(x)",
    lambda t, out, x: t * (x * -2),
    kinds="fc",
    is_step=False,
)
sin: Elementwise = _analytic(np.sin, lambda t, out, x: t * cos(x))
cos: Elementwise = _analytic(np.cos, lambda t, out, x: t * -sin(x))
tan = _analytic(np.tan, _tan_slope, (-1, 1))
sinh: Elementwise = _analytic(np.sinh, lambda t, out, x: t * cosh(x))
cosh: Elementwise = _analytic(np.cosh, lambda t, out, x: t * sinh(x))
arcsin = _analytic(np.arcsin, lambda t, out, x: t / sqrt(one_minus_square(x)), (-0.8, 0.8))
arccos = _analytic(np.arccos, lambda t, out, x: t / -sqrt(one_minus_square(x)), (-0.8, 0.8))
arctan = _analytic(np.arctan, _arctan_slope)
arcsinh = _analytic(np.arcsinh, _arcsinh_slope)
arccosh = _analytic(np.arccosh, lambda t, out, x: t / (sqrt(x - 1) * sqrt(x + 1)), (1.5, 3))
arctanh = _analytic(np.arctanh, lambda t, out, x: t / one_minus_square(x), (-0.8, 0.8))

hypot: Elementwise = elementwise(
    "hypot",
    np.hypot,
    "hypot(x, y)",
    lambda t, out, x, y: t * direction_cosine(x, y),
    lambda t, out, x, y: t * direction_cosine(y, x),
    work=6,
)
# x / hypot(x, y). The quotient's own slope would cancel where y is much smaller than x.
direction_cosine: Elementwise = elementwise(
    "direction_cosine",
    formulas.direction_cosine,
    "direction_cosine(x, y)",
    lambda t, out, x, y: _per_radius(t * direction_cosine(y, x), x, y) * direction_cosine(y, x),
    lambda t, out, x, y: _per_radius(t * direction_cosine(y, x), x, y) * -out,
    work=6,
    is_step=False,
)
arctan2 = elementwise(
    "arctan2",
    np.arctan2,
    "atan2(x, y)",
    lambda t, out, x, y: _per_radius(t * direction_cosine(y, x), x, y),
    lambda t, out, x, y: _per_radius(t * -direction_cosine(x, y), x, y),
    work=8,
)
imaginary_part = elementwise(
    "imaginary_part",
    np.imag,
    "imaginary_part(x)",
    lambda t, out, x: convert(_times_i(t, -1), out.dtype),
    kinds="c",
    result="real",
    is_step=False,
)
# The derivative of sinc whose order is y.
sinc_derivative: Elementwise = elementwise(
    "sinc_derivative",
    formulas.by_order(formulas.sinc_derivative, formulas.MOST_SINC_ORDER),
    "sinc_derivative(x, y)",
    lambda t, out, x, order: t * sinc_derivative(x, order + 1),
    flat,
    work=40,
    domain=(0.1, 2),
    is_step=False,
)

exp2 = _analytic(np.exp2, lambda t, out, x: t * (out * _LOG_2))
cbrt = elementwise(
    "cbrt", np.cbrt, "cbrt(x)", lambda t, out, x: t / (out * out * 3), work=6, domain=(0.5, 2)
)
logaddexp2 = elementwise(
    "logaddexp2",
    np.logaddexp2,
    "logaddexp2(x, y)",
    lambda t, out, x, y: t * share(x, y, _LOG_2),
    lambda t, out, x, y: t * share(y, x, _LOG_2),
    work=6,
)
