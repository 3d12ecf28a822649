"""Elementwise steps. Most follow from their primitive's record."""

from collections.abc import Callable

import numpy as np

from gradserve_core.checks import wrong
from gradserve_core.dtypes import MASK, SPELLINGS, UINT64, DType, kind_of, unsupported_dtype
from gradserve_core.errors import InvalidArgumentError
from gradserve_core.ir import Constant, Value, is_known
from gradserve_core.primitives import elementwise as primitives
from gradserve_core.primitives.elementwise_rules import ELEMENTWISE, Elementwise
from gradserve_core.primitives.reduce import P_NORM, SUM
from gradserve_core.primitives.shape import RESHAPE
from gradserve_core.steps.operands import (
    Number,
    check_broadcast,
    check_not_mask,
    check_real,
    in_dtype,
    promoted,
    together,
)


def checked(primitive: Elementwise, *operands: Value) -> list[Value]:
    """The operands in one dtype, which the primitive takes."""
    found = together(*operands, floating="i" not in primitive.kinds)
    if "f" not in primitive.kinds and kind_of(found[0].dtype) in "fc":
        raise InvalidArgumentError(f"it is defined only for integers, not for {found[0].dtype}")
    if "c" not in primitive.kinds:
        check_real(found[0])
    if "b" not in primitive.kinds:
        check_not_mask(found[0])
    return found


def _step(primitive: Elementwise) -> Callable[..., Value]:
    def unary(x: Value) -> Value:
        return primitive(*checked(primitive, x))

    def binary(x: Value, y: Value) -> Value:
        return primitive(*checked(primitive, x, y))

    def ternary(x: Value, y: Value, z: Value) -> Value:
        return primitive(*checked(primitive, x, y, z))

    steps: list[Callable[..., Value]] = [unary, binary, ternary]
    return steps[primitive.arity - 1]


def _square(x: Value) -> Value:
    """The square of an absolute value or of a 2-norm is smooth at 0, though those are not.

    So it is computed without them, or its second derivative there would be 0.
    """
    return _smooth_square(x) or x * x


def _smooth_square(x: Value, depth: int = 4) -> Value | None:
    """It looks through the few equations that end a norm or a standard deviation."""
    if not (x.equation and depth and kind_of(x.dtype) == "f"):
        return None
    primitive, (inner, *others), params, _, _ = x.equation
    if primitive is primitives.absolute:
        return primitives.convert(inner * primitives.conjugated(inner), x.dtype)
    if primitive is P_NORM and (params["porder"], params["epsilon"]) == (2, 0):
        return SUM(_square(inner), axes=params["axes"])
    # A standard deviation divides its norm by a known number, and in float64.
    divisor = others[0] if primitive is primitives.divide and x.dtype.itemsize == 8 else None
    is_scaled = isinstance(divisor, Constant) and divisor.slot is None
    if (is_scaled or primitive in (RESHAPE, primitives.CONVERT)) and (
        found := _smooth_square(inner, depth - 1)
    ):
        return found / others[0] / others[0] if is_scaled else primitive(found, **params)
    return None


def add(x: Value, y: Value) -> Value:
    x, y = together(x, y)
    return x | y if x.dtype == MASK else x + y


def multiply(x: Value, y: Value) -> Value:
    x, y = together(x, y)
    return x & y if x.dtype == MASK else _square(x) if x is y else x * y


def power(x: Value, y: Value) -> Value:
    base, exponent = checked(primitives.power, x, y)
    if isinstance(y, Number) and base.dtype.kind == "i" and y.number < 0:
        raise InvalidArgumentError("an integer has no negative power; use astype first", "y")
    if isinstance(y, Number) and is_known(y, 2):
        return _square(base)
    if isinstance(y, Number) and is_known(y, -1):
        return primitives.divide(1, base)
    return primitives.power(base, exponent)


def _compared(primitive: Elementwise, x: Value, y: Value) -> Value:
    """As in NumPy, any two integers are compared exactly, though no dtype may hold them both."""
    if kind_of(x.dtype) == kind_of(y.dtype) == "i":
        if UINT64 in (x.dtype, y.dtype) and any(map(_may_be_negative, (x, y))):
            check_broadcast(x.shape, y.shape)
            x, y = in_dtype(x, x.dtype), in_dtype(y, y.dtype)
            is_negative = primitives.less(y if x.dtype == UINT64 else x, 0)
            x, y = (
                primitives.select(
                    is_negative, int(each.dtype == UINT64), primitives.convert(each, UINT64)
                )
                for each in (x, y)
            )
        elif _exceeds(x, y.dtype) or _exceeds(y, x.dtype):
            x, y = in_dtype(x, np.dtype("i8")), in_dtype(y, np.dtype("i8"))
    return primitive(*checked(primitive, x, y))


def _may_be_negative(x: Value) -> bool:
    return bool(x.number < 0) if isinstance(x, Number) else x.dtype.kind == "i"


def _exceeds(x: Value, dtype: DType) -> bool:
    return isinstance(x, Number) and not np.iinfo(dtype).min <= x.number <= np.iinfo(dtype).max


def _comparison(primitive: Elementwise, is_swapped: bool = False) -> Callable[..., Value]:
    def step(x: Value, y: Value) -> Value:
        return _compared(primitive, y, x) if is_swapped else _compared(primitive, x, y)

    return step


def clip(x: Value, min: Value | None = None, max: Value | None = None) -> Value:
    x, *bounds = together(x, *filter(None, (min, max)))
    check_real(x)
    raised = primitives.clip_below(x, bounds[0]) if min else x
    return primitives.clip_above(raised, bounds[-1]) if max else raised


def where(condition: Value, x: Value, y: Value) -> Value:
    check_broadcast(condition.shape, x.shape, y.shape)
    return primitives.select(in_dtype(condition, MASK), *promoted(x, y))


def astype(x: Value, dtype: str) -> Value:
    if not isinstance(dtype, str):
        raise wrong("dtype", "a dtype's name", dtype)
    if dtype not in SPELLINGS:
        raise InvalidArgumentError(unsupported_dtype("the result", dtype).detail, "dtype")
    return primitives.convert(x, SPELLINGS[dtype])


def stop_gradient(x: Value) -> Value:
    return primitives.STOP_GRADIENT(*promoted(x))


STEPS: dict[str, Callable[..., Value]] = {
    name: _step(primitive) for name, primitive in ELEMENTWISE.items() if primitive.is_step
}
STEPS |= {
    each.__name__: each for each in (add, multiply, power, clip, where, astype, stop_gradient)
}
STEPS |= {
    each.name: _comparison(each)
    for each in (primitives.equal, primitives.not_equal, primitives.less, primitives.less_equal)
}
STEPS["greater"] = _comparison(primitives.less, is_swapped=True)
STEPS["greater_equal"] = _comparison(primitives.less_equal, is_swapped=True)
