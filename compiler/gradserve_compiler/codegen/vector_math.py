"""Elementwise functions written in arithmetic and comparisons, so that they run on vectors.

The C library has them only for single numbers. Each is within a few units in the last place.
"""

import math
from collections.abc import Callable, Sequence
from functools import partial

import numpy as np

from gradserve_compiler.codegen.scalars import F4, F8, I4, I8, Scalar
from gradserve_core.dtypes import DType
from gradserve_core.primitives.elementwise_random import WORD, philox

LN_2 = math.log(2)
# The first part has so few digits that its product with an exponent is exact.
_LN_2_PARTS = 0.693145751953125, 1.4286068203094173e-06


def _bits(dtype: DType) -> tuple[DType, int, int]:
    """The integer dtype of its size, the bits of its mantissa, and its exponent's bias."""
    return (I4, 23, 127) if dtype == F4 else (I8, 52, 1023)


def _polynomial(x: Scalar, terms: Sequence[float]) -> Scalar:
    total = x.code.constant(terms[-1], x.dtype)
    for term in terms[-2::-1]:
        total = total.times_plus(x, term)
    return total


def _two_to(exponent: Scalar) -> Scalar:
    """The exponent is a whole number, held as a float, whose power is a normal number."""
    integer, digits, bias = _bits(exponent.dtype)
    return ((exponent + (2.0**digits + bias)).bits_as(integer) << digits).bits_as(exponent.dtype)


def _scaled(x: Scalar, exponent: Scalar, parts: int = 2) -> Scalar:
    """x times 2 to the exponent, in steps, since the power alone may be out of range."""
    for left in range(parts, 1, -1):
        step = x.code.apply("rint", exponent * (1 / left))
        x, exponent = x * _two_to(step), exponent - step
    return x * _two_to(exponent)


def _exp_parts(x: Scalar) -> tuple[Scalar, Scalar]:
    """Gives m and n such that exp(x) is (1 + m) times 2 to the n."""
    reach = 105 if x.dtype == F4 else 750
    # A NaN fails both comparisons, and so stays.
    x = (x < -reach).select(-reach, (x > reach).select(reach, x))
    exponent = x.code.apply("rint", x * (1 / LN_2))
    rest = exponent.times_plus(-_LN_2_PARTS[1], exponent.times_plus(-_LN_2_PARTS[0], x))
    terms = [1 / math.factorial(n) for n in range(2, 8 if x.dtype == F4 else 14)]
    return (rest * rest).times_plus(_polynomial(rest, terms), rest), exponent


def exp(x: Scalar) -> Scalar:
    more, exponent = _exp_parts(x)
    return _scaled(more + 1, exponent)


def expm1(x: Scalar) -> Scalar:
    more, exponent = _exp_parts(x)
    power = _two_to(exponent.clamped(-60, 60))
    near = exponent.same_as(0).select(more, more.times_plus(power, power - 1))
    return (exponent > 60).select(exp(x), near)


def _split(x: Scalar, least: float) -> tuple[Scalar, Scalar]:
    """A positive x as a mantissa from `least` up to twice that, and an exponent."""
    integer, digits, _ = _bits(x.dtype)
    is_tiny = x < float(np.finfo(x.dtype).smallest_normal)
    bits = is_tiny.select(x * 2.0**digits, x).bits_as(integer)
    exponent = (bits - int(np.array(least, x.dtype).view(integer))) >> digits
    mantissa = (bits - (exponent << digits)).bits_as(x.dtype)
    whole = exponent.to(I4).to(x.dtype)
    return mantissa, is_tiny.select(whole - digits, whole)


def _logarithm(x: Scalar, combine: Callable[[Scalar, Scalar], Scalar]) -> Scalar:
    """`combine` gets the natural logarithm of x's mantissa, and x's exponent."""
    mantissa, exponent = _split(x, math.sqrt(0.5))
    ratio = (above := mantissa - 1) / (mantissa + 1)
    terms = [2 / n for n in range(3, 11 if x.dtype == F4 else 23, 2)]
    series = (square := ratio * ratio) * _polynomial(square, terms)
    found = combine((series - above).times_plus(ratio, above), exponent)
    special = x.same_as(0).select(-math.inf, (x < 0).select(math.nan, x))
    return ((x > 0) & (x < math.inf)).select(found, special)


def log(x: Scalar) -> Scalar:
    high, low = _LN_2_PARTS
    return _logarithm(x, lambda part, n: n.times_plus(high, n.times_plus(low, part)))


def log1p(x: Scalar) -> Scalar:
    """What the addition has rounded away is added back, to first order."""
    lost = (x - ((more := x + 1) - 1)) / more
    return more.same_as(1).select(x, log(more) + (abs(lost) < 1).select(lost, 0))


def tanh(x: Scalar) -> Scalar:
    less = expm1(abs(x) * -2)
    return x.code.apply("copysign", less / (less + 2), x)


def sigmoid(x: Scalar) -> Scalar:
    small = exp(-abs(x))
    return (x < 0).select(small, 1) / (small + 1)


def sigmoid_derivative(x: Scalar) -> Scalar:
    small = exp(-abs(x))
    return small / ((small + 1) * (small + 1))


def logaddexp(x: Scalar, y: Scalar) -> Scalar:
    # Two equal infinities have no difference.
    return x.code.apply("maximum", x, y) + log1p(exp(x.same_as(y).select(0, -abs(x - y))))


def sign(x: Scalar) -> Scalar:
    return (x > 0).select(1, (x < 0).select(-1, x))


def _is_normal(x: Scalar) -> Scalar:
    return (abs(x) >= float(np.finfo(x.dtype).smallest_normal)) & (abs(x) < math.inf)


def multiply_ratio(x: Scalar, y: Scalar, z: Scalar) -> Scalar:
    return _is_normal(ratio := y / z).select(x * ratio, x * y / z)


def multiply_power(x: Scalar, base: Scalar, exponent: Scalar) -> Scalar:
    apply = x.code.apply
    factor = apply("power", base, exponent)
    half = factor.same_as(factor).select(apply("power", abs(base), exponent * 0.5), factor)
    is_plain = _is_normal(factor) | base.same_as(0) | ~(abs(base) < math.inf)
    return is_plain.select(x * factor, x * apply("copysign", half, factor) * half)


def direction_cosine(x: Scalar, y: Scalar) -> Scalar:
    size = x.code.apply("maximum", abs(x), abs(y))
    x, y = (abs(each).same_as(size).select(sign(each), each / size) for each in (x, y))
    return size.same_as(0).select(0, x / x.code.apply("sqrt", x * x + y * y))


def binary_exponent(x: Scalar) -> Scalar:
    return ((abs(x) > 0) & (abs(x) < math.inf)).select(_split(abs(x), 0.5)[1], 0)


def times_two_to(x: Scalar, exponent: Scalar) -> Scalar:
    reach = 3 * (_bits(x.dtype)[2] - 2)
    return _scaled(x, x.code.apply("trunc", exponent.clamped(-reach, reach)), 3)


def _draw(op: str, *given: Scalar) -> Scalar:
    """Makes a random number. The seed is converted here, so that all of its draws share that."""
    words = [(x > 0).select(x.clamped(0, 2.0**53), 0).to(I8) for x in given]
    return given[0].code.pure(op, words, F8)


def _fractions(stream: int, low: Scalar, high: Scalar, place: Scalar) -> list[Scalar]:
    zero = place.code.constant(0, I8)
    a, b, c, d = philox((place & WORD, place >> 32 & WORD, zero + stream, zero), (low, high))
    return [(upper << 21 | lower >> 11).to(F8) * 2.0**-53 for lower, upper in ((a, b), (c, d))]


def random_normal(*given: Scalar) -> Scalar:
    first, second = _fractions(1, *given)
    angle = (second - 0.5) * math.pi
    terms = [(-1) ** n / math.factorial(2 * n + 1) for n in range(11)]
    radius = first.code.apply("sqrt", log(-first + 1) * -2)
    return radius * (angle * _polynomial(angle * angle, terms))


FUNCTIONS: dict[str, Callable[..., Scalar]] = {
    each.__name__: each
    for each in (
        *(exp, expm1, log, log1p, tanh, sigmoid, sigmoid_derivative, logaddexp, sign),
        *(multiply_ratio, multiply_power, binary_exponent, times_two_to, direction_cosine),
    )
}
FUNCTIONS |= {
    "log2": lambda x: _logarithm(x, lambda part, n: part.times_plus(1 / LN_2, n)),
    "clip_below": lambda x, y: x.code.apply("maximum", x, y),
    "clip_above": lambda x, y: x.code.apply("minimum", x, y),
    "ndtr": lambda x: (x.code.apply("erfc", x.to(F8) * -math.sqrt(0.5)) * 0.5).to(x.dtype),
    "one_minus_square": lambda x: (-x + 1) * (x + 1),
    "invert": lambda x: x ^ -1,
    "left_shift": lambda x, y: ((y >= 0) & (y < 64)).select(
        x.code.apply("shift_left", x, y & 63), 0
    ),
    "right_shift": lambda x, y: x.code.apply(
        "shift_right", x, (y >= 0).select(y.clamped(0, 63), 63)
    ),
}
# A draw has hundreds of statements, and a row may make dozens of draws. Written out each time they
# would take LLVM many seconds, so each of these becomes one function that the kernel calls.
DRAWS: dict[str, Callable[..., Scalar]] = {
    "random_uniform": lambda *given: _fractions(0, *given)[0],
    "random_normal": random_normal,
    "random_normal_float32": lambda *given: random_normal(*given).to(F4),
}
FUNCTIONS |= {op: partial(_draw, op) for op in ("random_uniform", "random_normal")}
