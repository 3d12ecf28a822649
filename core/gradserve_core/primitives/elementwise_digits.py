"""Primitives that work on a number's digits: rounding, remainders, exponents and bits."""

import numpy as np

from gradserve_core.primitives import formulas
from gradserve_core.primitives.elementwise import sign
from gradserve_core.primitives.elementwise_rules import LINEAR, Elementwise, elementwise
from gradserve_core.primitives.rules import flat

floor = elementwise("floor", np.floor, "floor(x)", flat)
ceil = elementwise("ceil", np.ceil, "ceil(x)", flat)
trunc = elementwise("trunc", np.trunc, "trunc(x)", flat)
rint = elementwise("rint", np.rint, "rint(x)", flat, kinds="fc")

floor_divide = elementwise(
    "floor_divide", np.floor_divide, "floor_divide(x, y)", flat, flat, kinds="if", work=16
)
remainder = elementwise(
    "remainder",
    np.remainder,
    "floor_remainder(x, y)",
    lambda t, out, x, y: t,
    lambda t, out, x, y: t * -floor_divide(x, y),
    kinds="if",
    work=16,
)
fmod = elementwise(
    "fmod",
    np.fmod,
    "truncated_remainder(x, y)",
    lambda t, out, x, y: t,
    lambda t, out, x, y: t * rint((out - x) / y),
    kinds="if",
    work=16,
)

copysign: Elementwise = elementwise(
    "copysign",
    np.copysign,
    "copysign(x, y)",
    lambda t, out, x, y: t * (sign(x) * copysign(1, y)),
    flat,
)
nextafter = elementwise(
    "nextafter", np.nextafter, "nextafter(x, y)", lambda t, out, x, y: t, flat, work=5
)
# The exponents of these two are whole numbers that are held as floats.
binary_exponent = elementwise(
    "binary_exponent",
    lambda x: np.where(np.isfinite(x), np.frexp(x)[1], 0).astype(x.dtype),
    "binary_exponent(x)",
    flat,
    work=5,
    is_step=False,
)
times_two_to = elementwise(
    "times_two_to", formulas.times_two_to, "times_two_to(x, y)", LINEAR, flat, work=5, is_step=False
)


def _of_integers(function: np.ufunc, cuda: str, work: int = 1) -> Elementwise:
    slopes = [flat] * function.nin
    return elementwise(function.__name__, function, cuda, *slopes, kinds="i", work=work)


bitwise_and = _of_integers(np.bitwise_and, "x & y")
bitwise_or = _of_integers(np.bitwise_or, "x | y")
bitwise_xor = _of_integers(np.bitwise_xor, "x ^ y")
invert = _of_integers(np.invert, "~x")
bitwise_count = _of_integers(np.bitwise_count, "__popcll(magnitude(x))")
left_shift = _of_integers(np.left_shift, "left_shift(x, y)")
right_shift = _of_integers(np.right_shift, "right_shift(x, y)")
gcd = _of_integers(np.gcd, "common_divisor(magnitude(x), magnitude(y))", 400)
lcm = _of_integers(np.lcm, "common_multiple(magnitude(x), magnitude(y))", 400)
