"""Reductions, norms and softmax. A reduced axis stays, with a length of 1.

The gradients of the reductions that are not linear have kernels of their own, which `reduction_vjp`
runs. Their further derivatives are worked out in float64.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from gradserve_core.dtypes import Shape, TensorType
from gradserve_core.ir import Example, Primitive, Value, constant
from gradserve_core.primitives.elementwise import (
    STOP_GRADIENT,
    absolute,
    absorbing_multiply,
    convert,
    equal,
    exp,
    in_double,
    keep,
    less,
    log1p,
    maximum,
    not_equal,
    power,
    select,
    sign,
    sqrt,
)
from gradserve_core.primitives.rules import (
    batch_lanes,
    complexes,
    floats,
    like_first,
    transposed_by,
)
from gradserve_core.primitives.scan import CUMPROD
from gradserve_core.primitives.shape import broadcast, reshape, transpose


def kept_shape(shape: Shape, axes: Sequence[int]) -> Shape:
    return tuple(1 if axis in axes else size for axis, size in enumerate(shape))


def lane_length(shape: Shape, axes: Sequence[int]) -> int:
    return math.prod(shape[axis] for axis in axes)


def is_piecewise_linear(op: str, porder: float = 2, **others: Any) -> bool:
    return op in ("max", "min") or (op == "p_norm" and abs(porder) in (0, math.inf)) or porder == 1


def _reduced(x: Value, *others: Value, axes: Shape, **options: Any) -> TensorType:
    return TensorType(kept_shape(x.shape, axes), x.dtype)


def _finite_maximum(x: Value, axes: Shape) -> Value:
    """What to subtract before exp, so that it does not overflow."""
    largest = MAX(x, axes=axes, ties="split")
    return keep(largest, less(absolute(largest), math.inf))


def _logsumexp(x: Value, axes: Shape) -> Value:
    """The largest term, which is 1, stays out of the sum, so that it drowns none of the others."""
    top = _finite_maximum(x, axes)
    is_top = equal(x, top)
    ties = SUM(convert(is_top, x.dtype), axes=axes) - 1
    return log1p(SUM(keep(exp(x - top), ~is_top), axes=axes) + ties) + top


def _softmax(x: Value, axes: Shape) -> Value:
    """A lane of only -inf gets zeros. The weights of any other lane add up to 1 at least."""
    top = MAX(x, axes=axes, ties="split")
    weights = exp(x - keep(top, not_equal(top, -math.inf)))
    return weights / maximum(SUM(weights, axes=axes), 1)


def _softmax_jvp(shares: Value, t: Value, axes: Shape) -> Value:
    """Adding a number to a lane of t changes nothing, so the tangent of a share over a half is
    subtracted first. Otherwise that share's result would cancel to 0 as the share nears 1.
    """
    t = t - SUM(keep(t, less(0.5, shares)), axes=axes)
    return shares * (t - SUM(shares * t, axes=axes))


def _p_norm(x: Value, axes: Shape, porder: float, **options: Any) -> Value:
    sizes = absolute(x)
    if porder in (0, 1):
        return SUM(sizes if porder else convert(not_equal(sizes, 0), x.dtype), axes=axes)
    unit = (MAX if porder > 0 else MIN)(sizes, axes=axes, ties="split")
    unit = maximum(unit, 0)
    if math.isinf(porder):
        return unit
    # In units of the element that counts most, no power overflows.
    unit = select(less(0, unit) & less(unit, math.inf), unit, 1)
    if porder == 2:
        return sqrt(SUM((ratio := sizes / unit) * ratio, axes=axes)) * unit
    return power(SUM(power(sizes / unit, porder), axes=axes), 1 / porder) * unit


def _product_of_the_others(x: Value, axes: Shape) -> Value:
    order = [axis for axis in range(len(x.shape)) if axis not in axes] + list(axes)
    moved, length = transpose(x, order), lane_length(x.shape, axes)
    rows = reshape(moved, (math.prod(kept_shape(x.shape, axes)), length))
    sides = (CUMPROD(rows, axis=1, exclusive=True, reverse=flag) for flag in (False, True))
    others = reshape(absorbing_multiply(*sides), moved.shape)
    return transpose(others, [order.index(axis) for axis in range(len(order))])


def _norm_slopes(x: Value, axes: Shape, porder: float, epsilon: float, ties: str) -> Value:
    norm = P_NORM(x, axes=axes, porder=porder, epsilon=0.0, ties=ties)
    ratio = x / (norm + epsilon)
    if porder == 2:
        return keep(ratio, not_equal(norm, 0))
    slopes = sign(x) * power(absolute(ratio), porder - 1)
    return keep(slopes, not_equal(x, 0) & not_equal(norm, 0))


# By op: the result's derivative in each element, in a form that can be differentiated again.
_SLOPES: dict[str, Callable[..., Value]] = {
    "prod": _product_of_the_others,
    "logsumexp": lambda x, axes: SOFTMAX(x, axes=axes),
    "p_norm": _norm_slopes,
}


def _reduction_vjp(x: Value, g: Value, op: str, **params: Any) -> Value:
    if is_piecewise_linear(op, **params):
        return REDUCTION_VJP(STOP_GRADIENT(x), g, op=op, **params)
    return convert(absorbing_multiply(_SLOPES[op](in_double(x), **params), in_double(g)), x.dtype)


def _reduction_jvp(x: Value, t: Value, axes: Shape, **params: Any) -> Value:
    wide = in_double(x) if params["op"] == "prod" else x
    ones = constant(kept_shape(x.shape, axes), wide.dtype, 1)
    slopes = REDUCTION_VJP(wide, ones, axes=axes, **params)
    return convert(SUM(absorbing_multiply(slopes, convert(t, wide.dtype)), axes=axes), x.dtype)


def _nonlinear(
    op: str, variants: Sequence[dict[str, Any]], definition: Callable[..., Value] | None = None
) -> Primitive:
    _VARIANTS.extend({"op": op, **each} for each in variants)
    return Primitive(
        name=op,
        type_rule=_reduced,
        jvp=lambda tangents, out, x, **params: REDUCTION_JVP(x, tangents[0], op=op, **params),
        definition=definition,
        batch=batch_lanes(op),
        examples=[Example([floats(2, 3, 4)], {"axes": (0, 2), **each}) for each in variants],
    )


def _derivative_examples(shape: Shape) -> list[Example]:
    with_zeros = np.array([[1.5, 0, -2], [0, 3, 0]])
    other = floats(*shape)
    return [Example([floats(2, 3), other], {"axes": (1,), **each}) for each in _VARIANTS] + [
        Example([with_zeros, other], {"axes": (1,), "op": "prod"}),
        Example([complexes(2, 3), complexes(*shape)], {"axes": (1,), "op": "prod"}),
    ]


_VARIANTS: list[dict[str, Any]] = []
SUM = Primitive(
    name="sum",
    type_rule=_reduced,
    linear=[0],
    transpose=lambda g, is_linear, x, axes: [broadcast(g, x.shape)],
    batch=batch_lanes("sum"),
    simplify=lambda x, axes: x if lane_length(x.shape, axes) == 1 else None,
    examples=[Example([floats(2, 3, 4)], {"axes": (0, 2)}), Example([floats(0)], {"axes": (0,)})],
)
# Not a sum and a division, since the sum may overflow where the mean does not.
MEAN = Primitive(
    name="mean",
    type_rule=_reduced,
    linear=[0],
    transpose=lambda g, is_linear, x, axes: [broadcast(g / lane_length(x.shape, axes), x.shape)],
    batch=batch_lanes("mean"),
    examples=[Example([each], {"axes": (1,)}) for each in (floats(2, 3), complexes(2, 3))],
)
PROD = _nonlinear("prod", [{}])
MAX = _nonlinear("max", [{"ties": "split"}])
MIN = _nonlinear("min", [{"ties": "full"}])
LOGSUMEXP = _nonlinear("logsumexp", [{}], _logsumexp)
P_NORM = _nonlinear(
    "p_norm",
    [{"porder": p, "epsilon": 0.0, "ties": "split"} for p in (0, 1, 2, 3, 0.5, -1, -math.inf)],
    _p_norm,
)
REDUCTION_JVP: Primitive = Primitive(
    name="reduction_jvp",
    type_rule=_reduced,
    linear=[1],
    transpose=transposed_by("reduction_vjp"),
    definition=_reduction_jvp,
    batch=batch_lanes("reduction_jvp"),
    examples=_derivative_examples((2, 3)),
)
REDUCTION_VJP: Primitive = Primitive(
    name="reduction_vjp",
    type_rule=like_first,
    linear=[1],
    transpose=transposed_by("reduction_jvp"),
    definition=_reduction_vjp,
    batch=batch_lanes("reduction_vjp"),
    examples=_derivative_examples((2, 1)),
)
SOFTMAX: Primitive = Primitive(
    name="softmax",
    type_rule=like_first,
    jvp=lambda tangents, out, x, axes: SOFTMAX_JVP(out, tangents[0], axes=axes),
    definition=_softmax,
    batch=batch_lanes("softmax"),
    examples=[Example([floats(3, 4)], {"axes": (axis,)}, (-4, 4)) for axis in (0, 1)],
)
# Its Jacobian is symmetric, so it is its own transpose. Its first operand is a softmax's result.
SOFTMAX_JVP: Primitive = Primitive(
    name="softmax_jvp",
    type_rule=like_first,
    linear=[1],
    transpose=transposed_by("softmax_jvp"),
    definition=_softmax_jvp,
    batch=batch_lanes("softmax_jvp"),
    examples=[Example([np.array([[0.25, 0.375, 0.375]]), floats(1, 3)], {"axes": (1,)})],
)
