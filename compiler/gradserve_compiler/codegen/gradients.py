"""Writes the gradients of reductions in other primitives, as carefully as their fixed kernels."""

import math
from collections.abc import Callable
from typing import Any

from gradserve_core.dtypes import Shape
from gradserve_core.ir import Equation, Program, Value, closed
from gradserve_core.primitives.elementwise import (
    absolute,
    absorbing_multiply,
    convert,
    equal,
    exp,
    in_double,
    keep,
    less,
    maximum,
    multiply_ratio,
    not_equal,
    select,
    sign,
    sqrt,
    widened,
)
from gradserve_core.primitives.elementwise_digits import binary_exponent, times_two_to
from gradserve_core.primitives.reduce import MAX, MIN, PROD, SUM


def definition(equation: Equation) -> Program:
    options = dict(equation.params)
    rule = _RULES[options.pop("op")]
    return closed(
        lambda x, g: [convert(rule(widened(x), widened(g), **options), x.dtype)], equation.operands
    )


def _extreme(x: Value, g: Value, axes: Shape, ties: str, is_max: bool) -> Value:
    """A lane that has a NaN gets NaN throughout."""
    best = (MAX if is_max else MIN)(x, axes=axes, ties=ties)
    wins = equal(x, best)
    share = g / SUM(convert(wins, x.dtype), axes=axes) if ties == "split" else g
    return select(wins, share, keep(best, not_equal(best, best)))


def _logsumexp(x: Value, g: Value, axes: Shape) -> Value:
    top = MAX(x, axes=axes, ties="split")
    # The exponential is applied in halves, since alone it may underflow when the result does not.
    half = exp(keep(x - top, not_equal(x, top)) * 0.5)
    factor = keep(g / SUM(half * half, axes=axes), not_equal(top, -math.inf))
    return absorbing_multiply(half, factor) * half


def _norm(x: Value, g: Value, axes: Shape, porder: float, epsilon: float, ties: str) -> Value:
    if porder == 1:
        return absorbing_multiply(sign(x), g)
    if porder != 2:
        shares = _extreme(absolute(x), g, axes, ties, porder > 0)
        return select(not_equal(shares, shares), shares, absorbing_multiply(sign(x), shares))
    unit = maximum(MAX(absolute(x), axes=axes, ties="split"), 0)
    unit = select(less(0, unit) & less(unit, math.inf), unit, 1)
    norm = sqrt(SUM((ratio := absolute(x) / unit) * ratio, axes=axes))
    norm = norm + epsilon / unit if epsilon else norm
    return keep(multiply_ratio(x, g / norm, unit), not_equal(x, 0) | not_equal(norm, norm))


def _product(x: Value, g: Value, axes: Shape) -> Value:
    """Mantissas and exponents are kept apart, so that no partial product leaves the range."""
    x, g = in_double(x), in_double(g)
    factors = select(is_zero := equal(x, 0), 1, x)
    mantissas = times_two_to(factors, -(exponents := binary_exponent(factors)))
    scale = times_two_to(g, -(shift := binary_exponent(g))) * PROD(mantissas, axes=axes)
    others = times_two_to(scale / mantissas, SUM(exponents, axes=axes) + shift - exponents)
    return keep(others, equal(SUM(zeros := convert(is_zero, x.dtype), axes=axes), zeros))


def _by_sign(is_max: bool) -> Callable[..., Value]:
    def rule(x: Value, g: Value, **options: Any) -> Value:
        return _extreme(x, g, is_max=is_max, **options)

    return rule


_RULES: dict[str, Callable[..., Value]] = {
    "max": _by_sign(True),
    "min": _by_sign(False),
    "logsumexp": _logsumexp,
    "p_norm": _norm,
    "prod": _product,
}
