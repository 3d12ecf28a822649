"""Reductions and norms as steps."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any, Literal, TypeAlias

from gradserve_core.checks import Axes, check_epsilon, check_flag, check_number, check_ties
from gradserve_core.dtypes import UINT64, Shape, real_dtype
from gradserve_core.errors import InvalidArgumentError
from gradserve_core.gradients import AxisOption, Ties
from gradserve_core.ir import Primitive, Value
from gradserve_core.primitives import reduce
from gradserve_core.primitives.elementwise import absolute, convert, in_double, widened
from gradserve_core.primitives.shape import reshape
from gradserve_core.steps.operands import (
    check_real,
    integers_as_int64,
    order_key,
    promoted,
    summed_dtype,
)

# It keeps the reduced axes, as ones.
Reducer: TypeAlias = Callable[[Value, Shape], Value]


def _reduced(x: Value, reducer: Reducer, which: Axes, keepdims: object) -> Value:
    axes = which.check(len(x.shape))
    shape = tuple(size for axis, size in enumerate(x.shape) if axis not in axes)
    if check_flag("keepdims", keepdims) or which.keepdim:
        shape = reduce.kept_shape(x.shape, axes)
    return reshape(reducer(reshape(x, x.shape or (1,)), axes), shape)


def _plain(reducer: Reducer) -> Callable[..., Value]:
    def step(
        x: Value,
        axis: AxisOption = None,
        reduce_all: bool = False,
        keepdim: bool = False,
        keepdims: bool = False,
    ) -> Value:
        return _reduced(x, reducer, Axes(axis, reduce_all, keepdim), keepdims)

    return step


def _extreme(primitive: Primitive) -> Callable[..., Value]:
    def step(
        x: Value,
        axis: AxisOption = None,
        reduce_all: bool = False,
        keepdim: bool = False,
        keepdims: bool = False,
        ties: Ties = "split",
    ) -> Value:
        def reducer(x: Value, axes: Shape) -> Value:
            if not reduce.lane_length(x.shape, axes):
                raise InvalidArgumentError(f"an empty lane has no {primitive}imum", "axis")
            if x.dtype == UINT64:
                return convert(reducer(order_key(x), axes), UINT64) + 2**63
            return primitive(x, axes=axes, ties=check_ties(ties))

        check_real(x)
        return _reduced(x, reducer, Axes(axis, reduce_all, keepdim), keepdims)

    return step


def _accumulated(primitive: Primitive, x: Value, axes: Shape) -> Value:
    return convert(primitive(integers_as_int64(x), axes=axes), summed_dtype(x.dtype))


def _of_reals(primitive: Primitive, x: Value, axes: Shape, **options: Any) -> Value:
    check_real(x)
    (x,) = promoted(x, floating=True)
    return convert(primitive(widened(x), axes=axes, **options), x.dtype)


def p_norm(
    x: Value,
    porder: float | Literal["Infinity", "-Infinity"] = 2.0,
    axis: AxisOption = -1,
    asvector: bool = False,
    keepdim: bool = False,
    keepdims: bool = False,
    epsilon: float = 0.0,
    ties: Ties = "split",
) -> Value:
    options: dict[str, Any] = {
        "porder": check_number("porder", porder),
        "epsilon": check_epsilon(epsilon),
    }
    reducer = partial(_of_reals, reduce.P_NORM, **options, ties=check_ties(ties))
    return _reduced(x, reducer, Axes(axis, check_flag("asvector", asvector), keepdim), keepdims)


_euclidean_norm = partial(_of_reals, reduce.P_NORM, porder=2.0, epsilon=0.0, ties="split")


def _deviations(x: Value, axes: Shape) -> tuple[Value, float]:
    """The distances from the lane's mean, in float64 and in a unit that is given too.

    They are exactly 0 in a lane of equal elements. The unit is a power of two, and large enough
    that neither the distances nor the sum of their squares overflow unless the variance does.
    """
    count = max(1, reduce.lane_length(x.shape, axes))
    wide, unit = in_double(x), 1.0
    if wide is x:
        unit = 2.0 ** ((count.bit_length() + 1) // 2)
        wide = x * (1 / unit)
        # The mean of float64s is rounded, so that of what a rough mean leaves is taken off too.
        wide = wide - reduce.SUM(wide * (1 / count), axes=axes)
    found = wide - reduce.MEAN(wide, axes=axes)
    return absolute(found) if found.dtype.kind == "c" else found, unit


def _spread(is_root: bool) -> Callable[..., Value]:
    def step(x: Value, axis: AxisOption = None, ddof: float = 0, keepdims: bool = False) -> Value:
        def reducer(x: Value, axes: Shape) -> Value:
            (x,) = promoted(x, floating=True)
            distances, unit = _deviations(x, axes)
            freedom = max(0.0, reduce.lane_length(x.shape, axes) - check_number("ddof", ddof))
            if is_root:
                # As a norm, whose gradient in a constant lane is 0 where a root's would be NaN.
                found = _euclidean_norm(distances, axes) / (math.sqrt(freedom) / unit)
            else:
                found = reduce.SUM(distances * distances, axes=axes) / (freedom / unit**2)
            return convert(found, real_dtype(x.dtype))

        return _reduced(x, reducer, Axes(axis, False, False), keepdims)

    return step


STEPS: dict[str, Callable[..., Value]] = {
    "sum": _plain(partial(_accumulated, reduce.SUM)),
    "mean": _plain(lambda x, axes: reduce.MEAN(*promoted(x, floating=True), axes=axes)),
    "prod": _plain(partial(_accumulated, reduce.PROD)),
    **dict.fromkeys(["max", "amax"], _extreme(reduce.MAX)),
    **dict.fromkeys(["min", "amin"], _extreme(reduce.MIN)),
    "logsumexp": _plain(partial(_of_reals, reduce.LOGSUMEXP)),
    "frobenius_norm": _plain(_euclidean_norm),
    "p_norm": p_norm,
    "var": _spread(is_root=False),
    "std": _spread(is_root=True),
}
