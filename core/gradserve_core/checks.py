"""Ops share these argument checks. Each error names the field and says what would be right."""

import math
import re
from collections.abc import Sequence
from typing import Any, NamedTuple

from gradserve_core.dtypes import (
    DTYPES,
    NAMES,
    DType,
    Shape,
    Tensor,
    check_shape,
    unsupported_dtype,
)
from gradserve_core.errors import InvalidArgumentError, quote
from gradserve_core.operands import NON_FINITE

# This is NumPy's limit on the axes of x[index]. Every other valid list is shorter.
LONGEST_LIST = 64
LONGEST_NAME = 200
# Control characters would act on the terminal that lists a name, and surrogates are not text.
_NOT_IN_NAMES = re.compile("[\x00-\x1f\x7f-\x9f\ud800-\udfff]")


def wrong(field: str, wanted: str, value: object) -> InvalidArgumentError:
    return InvalidArgumentError(f"{field} must be {wanted}, not {quote(value)}", field)


def check_name(name: object) -> str:
    """Checks a named tensor's name."""
    if not isinstance(name, str) or not 0 < len(name) <= LONGEST_NAME or _NOT_IN_NAMES.search(name):
        wanted = f"text of 1 to {LONGEST_NAME} characters, with no control character"
        raise wrong("name", wanted, name)
    return str(name)


def check_integer(field: str, value: object) -> int:
    if type(value) is not int:
        raise wrong(field, "an integer", value)
    return value


def check_integers(field: str, value: object) -> list[int]:
    """Accepts a list of integers or a single integer, and returns a list."""
    given: list[Any] = list(value) if isinstance(value, list | tuple) else [value]
    if len(given) > LONGEST_LIST:
        detail = f"{field} has {len(given):,} entries; the most is {LONGEST_LIST}"
        raise InvalidArgumentError(detail, field)
    if any(type(item) is not int for item in given):
        raise wrong(field, "an integer or a list of integers", value)
    return given


def check_number(field: str, value: object) -> float:
    number = NON_FINITE.get(value) if isinstance(value, str) else value
    if isinstance(number, bool) or not isinstance(number, int | float) or number != number:
        raise wrong(field, 'a number, "Infinity" or "-Infinity"', value)
    try:
        return float(number)
    except OverflowError as error:
        raise wrong(field, "within float64's range", value) from error


def check_choice(field: str, value: object, choices: Sequence[str]) -> str:
    if not isinstance(value, str) or value not in choices:
        raise wrong(field, " or ".join(f'"{choice}"' for choice in choices), value)
    return value


def check_flag(field: str, value: object) -> bool:
    if not isinstance(value, bool):
        raise wrong(field, "true or false", value)
    return value


def check_axis(field: str, value: object, rank: int) -> int:
    """Returns the axis counted from the front. A 0-d tensor is treated as having shape [1]."""
    axis, axes = check_integer(field, value), max(rank, 1)
    if not -axes <= axis < axes:
        raise wrong(field, f"from {-axes} to {axes - 1} for a tensor of rank {rank}", axis)
    return axis % axes


def check_axes(field: str, value: object, rank: int) -> list[int]:
    axes = [check_axis(field, axis, rank) for axis in check_integers(field, value)]
    if len(set(axes)) < len(axes):
        raise wrong(field, "a list that names no axis twice", value)
    return axes


def check_shape_option(field: str, value: object) -> Shape:
    return check_shape(field, check_integers(field, value))


def check_x_shape(x_shape: object, x: Tensor | None) -> Shape:
    """Returns x's shape, for ops that need only that and accept either `x_shape` or `x`."""
    if x_shape is None:
        if x is None:
            raise InvalidArgumentError("x_shape is required, unless x is given", "x_shape")
        return x.shape
    shape = check_shape_option("x_shape", x_shape)
    if x is not None and x.shape != shape:
        raise wrong("x_shape", f"x's shape, {list(x.shape)}", x_shape)
    return shape


def check_dtypes(x: Tensor | None, out_grad: Tensor, supported: Sequence[DType]) -> DType:
    for field, each in (("x", x), ("out_grad", out_grad)):
        if each is not None and each.dtype not in DTYPES:
            raise unsupported_dtype(field, NAMES[each.dtype], supported)
    if x is not None and x.dtype != out_grad.dtype:
        detail = (
            f"out_grad is {NAMES[out_grad.dtype]} but x is {NAMES[x.dtype]}; give both one dtype"
        )
        raise InvalidArgumentError(detail, "out_grad")
    if out_grad.dtype not in supported:
        raise unsupported_dtype("out_grad" if x is None else "x", NAMES[out_grad.dtype], supported)
    return out_grad.dtype


def check_result_shape(field: str, tensor: Tensor | None, *shapes: Shape) -> None:
    """`tensor`, if given, must have one of the shapes that the forward result can have."""
    if tensor is not None and tensor.shape not in shapes:
        wanted = " or ".join(str(list(shape)) for shape in dict.fromkeys(shapes))
        detail = (
            f"{field} has shape {list(tensor.shape)}; it must be the forward result's, {wanted}"
        )
        raise InvalidArgumentError(detail, field)


def one_axis(axis: int | None, dim: int | None, rank: int) -> int:
    """Returns the axis named by `axis` or its synonym `dim`, which must not disagree."""
    given = {"axis": axis, "dim": dim}
    axes = {check_axis(name, value, rank) for name, value in given.items() if value is not None}
    if not axes:
        raise InvalidArgumentError("axis is required; -1 is the last one", "axis")
    if len(axes) > 1:
        raise InvalidArgumentError(f"dim is {dim} but its synonym axis is {axis}; give one", "dim")
    return axes.pop()


class Axes(NamedTuple):
    """Holds the arguments that say which axes are reduced, as the caller gave them."""

    axis: object
    reduce_all: object
    keepdim: object

    def check(self, rank: int) -> tuple[int, ...]:
        check_flag("keepdim", self.keepdim)
        axes = [] if self.axis is None else check_axes("axis", self.axis, rank)
        if check_flag("reduce_all", self.reduce_all) or not axes:
            return tuple(range(max(rank, 1)))
        return tuple(sorted(axes))


def check_ties(ties: object) -> str:
    return check_choice("ties", ties, ("split", "full"))


def check_epsilon(epsilon: object) -> float:
    if not 0 <= (number := check_number("epsilon", epsilon)) < math.inf:
        raise wrong("epsilon", "finite, and 0 or more", epsilon)
    return number
