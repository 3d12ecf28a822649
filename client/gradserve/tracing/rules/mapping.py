"""NumPy's functions that apply a function of the user's."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_index

from gradserve.tracing.bodies import Body
from gradserve.tracing.rules.copies import copied
from gradserve.tracing.rules.creation import assembled
from gradserve.tracing.rules.shapes import reshaped
from gradserve.tracing.steps import active_trace, lift, rule_for
from gradserve.tracing.values import Traced
from gradserve_core.dtypes import TensorType


@rule_for(np.apply_along_axis)
def _apply_along_axis(
    func1d: Callable[..., Any], axis: int, arr: Any, *args: Any, **kwargs: Any
) -> Traced:
    """The function is traced once, and mapped over the lanes."""
    x: Any = lift(arr)
    axis = normalize_axis_index(axis, x.ndim)
    others = (*x.shape[:axis], *x.shape[axis + 1 :])
    if not (count := math.prod(others)):
        raise ValueError("Cannot apply_along_axis when any iteration dimensions are 0")
    lanes = reshaped(np.moveaxis(x, axis, -1), (count, x.shape[axis]))
    # The calls that the function makes are the user's own, so their labels are checked.
    active_trace().is_in_call = False
    lane = TensorType(lanes.shape[1:], x.dtype)
    body = Body(lambda lane: assembled(func1d(lane, *args, **kwargs)), [lane])
    (out,) = body.outputs
    (found,) = body.apply("vmap", [lanes], [TensorType((count, *out.shape), out.dtype)])
    own = range(out.ndim)
    result: Any = reshaped(found, others + out.shape)
    return copied(np.moveaxis(result, [len(others) + n for n in own], [axis + n for n in own]))


@rule_for(np.apply_over_axes)
def _apply_over_axes(func: Callable[..., Any], a: Any, axes: Any) -> Any:
    x: Any = lift(a)
    for axis in np.ravel(axes).tolist():
        found = func(x, axis := normalize_axis_index(axis, x.ndim))
        if not 0 <= x.ndim - found.ndim <= 1:
            raise ValueError("function is not returning an array of the correct shape")
        x = found if found.ndim == x.ndim else np.expand_dims(found, axis)
    return x


@rule_for(np.piecewise)
def _piecewise(x: Any, condlist: Any, funclist: Any, *args: Any, **kw: Any) -> Any:
    """Each function gets `x[mask]`, as in NumPy, so one that is not elementwise is refused."""
    x = lift(x)
    masks: Any = lift(assembled(condlist)).astype(bool)
    masks = masks[None] if masks.ndim == min(1, x.ndim) else masks
    if len(funclist) - (count := len(masks)) not in (0, 1):
        raise ValueError(f"with {count} conditions, {count} or {count + 1} functions are expected")
    points, masks = (x, masks) if x.ndim else (x[None], masks[:, None])
    result = np.zeros_like(points)
    for mask, piece in zip([*masks, ~np.any(masks, 0)], funclist, strict=False):
        result[mask] = piece(points[mask], *args, **kw) if callable(piece) else piece
    return reshaped(result, x.shape).as_array()
