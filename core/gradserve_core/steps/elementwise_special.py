"""Special functions as steps, where the step is more than its primitive's record gives."""

import math
from collections.abc import Callable
from typing import Any

from gradserve_core.checks import check_axis
from gradserve_core.dtypes import has_gradient
from gradserve_core.errors import InvalidArgumentError
from gradserve_core.ir import Value
from gradserve_core.primitives import elementwise_special as special
from gradserve_core.primitives import reduce
from gradserve_core.primitives.elementwise import (
    convert,
    equal,
    exp,
    in_double,
    keep,
    log1p,
    select,
    widened,
)
from gradserve_core.primitives.elementwise_rules import Elementwise
from gradserve_core.primitives.shape import reshape
from gradserve_core.steps.elementwise import checked
from gradserve_core.steps.operands import check_broadcast, in_dtype


def _inverse(primitive: Elementwise) -> Callable[..., Value]:
    """Its slope grows so fast with its result that the result is needed in float64."""

    def step(x: Value) -> Value:
        (x,) = checked(primitive, x)
        return convert(primitive(in_double(x)), x.dtype)

    return step


def digamma(x: Value) -> Value:
    return special.polygamma(*checked(special.polygamma, x), 0)


def polygamma(n: Value, x: Value) -> Value:
    """An order outside 0 to 100 gives NaN."""
    check_broadcast(n.shape, x.shape)
    if has_gradient(n.dtype):
        raise InvalidArgumentError(f"the order must be an integer, not {n.dtype}", "n")
    (x,) = checked(special.polygamma, x)
    return special.polygamma(x, in_dtype(n, x.dtype))


def log_softmax(x: Value, axis: int = -1) -> Value:
    """A lane of only -inf has the value NaN and the gradient 0, as in softmax.

    If one element is the largest, its weight of 1 is left to log1p. Its result and its gradient
    then come from the other weights alone, so they do not round to 0 however small those are.
    """
    (x,), axes = checked(special.erf, x), (check_axis("axis", axis, len(x.shape)),)
    if not x.size:
        return x
    wide = reshape(widened(x), x.shape or (1,))
    top = reduce.MAX(wide, axes=axes, ties="split")
    is_top, is_empty = equal(wide, top), equal(top, -math.inf)
    is_single = equal(reduce.SUM(convert(is_top, wide.dtype), axes=axes), 1)
    is_other = ~(is_top & is_single)
    shifted = keep(wide - top, is_other & ~is_empty)
    others = reduce.SUM(keep(exp(shifted), is_other), axes=axes) - convert(~is_single, wide.dtype)
    result = shifted - select(is_empty, math.nan, log1p(others))
    return convert(reshape(result, x.shape), x.dtype)


STEPS: dict[str, Callable[..., Any]] = {
    each.__name__: each for each in (digamma, polygamma, log_softmax)
}
STEPS |= {each.name: _inverse(each) for each in (special.erfinv, special.erfcinv, special.ndtri)}
