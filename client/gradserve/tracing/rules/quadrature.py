"""scipy.integrate's sums over samples, in terms of other rules."""

from typing import Any

import numpy as np

from gradserve.tracing.rules.reductions import floating
from gradserve.tracing.steps import lift, rule_for
from gradserve.tracing.values import Symbolic


def _samples(y: Any, x: Any, dx: Any, axis: int) -> tuple[Any, Any]:
    """The heights and the widths between them, each along its last axis."""
    y = lift(y)
    heights = np.moveaxis(y.astype(floating(y.dtype), copy=False), axis, -1)
    if not (count := heights.shape[-1]):
        raise ValueError("at least one point is required along the axis")
    if x is None:
        return heights, dx
    places: Any = lift(x)
    places = places if places.ndim == 1 else np.moveaxis(places, axis, -1)
    if places.ndim not in (1, heights.ndim) or places.shape[-1] != count:
        raise ValueError(f"x has shape {np.shape(x)}, which does not fit y's, {np.shape(y)}")
    return heights, np.diff(places.astype(floating(places.dtype), copy=False))


@rule_for("scipy.integrate.trapezoid")
def _trapezoid(y: Any, x: Any = None, dx: Any = 1.0, axis: int = -1) -> Any:
    return np.trapezoid(lift(y), x, dx, axis)


@rule_for("scipy.integrate.cumulative_trapezoid")
def _cumulative_trapezoid(
    y: Any, x: Any = None, dx: Any = 1.0, axis: int = -1, initial: Any = None
) -> Any:
    if isinstance(initial, Symbolic) or initial not in (None, 0):
        raise ValueError("`initial` must be `None` or `0`")
    y, widths = _samples(y, x, dx, axis)
    totals = np.cumulative_sum(
        widths * (y[..., 1:] / 2 + y[..., :-1] / 2), axis=-1, include_initial=initial is not None
    )
    return np.moveaxis(totals, -1, axis).copy()


@rule_for("scipy.integrate.simpson")
def _simpson(y: Any, x: Any = None, *, dx: Any = 1.0, axis: int = -1) -> Any:
    """An interval that is left over lies under the parabola through the last three points."""
    y, widths = _samples(y, x, dx, axis)
    if (count := y.shape[-1]) < 3:
        return np.sum(widths * (y[..., 1:] / 2 + y[..., :-1] / 2), -1)
    if x is None:
        widths = np.ones_like(y, shape=count - 1) * widths
    end = (count - 1) // 2 * 2
    left, right = widths[..., :end:2], widths[..., 1:end:2]
    both = left + right
    middle = y[..., 1:end:2] * _ratio(both, left) * _ratio(both, right)
    sides = y[..., :end:2] * (2 - _ratio(right, left))
    sides = sides + y[..., 2 : end + 1 : 2] * (2 - _ratio(left, right))
    total = np.sum(both / 6 * (sides + middle), -1)
    if count % 2:
        return total
    left, right = widths[..., -2], widths[..., -1]
    last = _ratio(3 * left + 2 * right, left + right) * y[..., -1]
    last = last + _ratio(3 * left + right, left) * y[..., -2]
    last = last - _ratio(right, left + right) * _ratio(right, left) * y[..., -3]
    return total + right / 6 * last


def _ratio(width: Any, other: Any) -> Any:
    """As in SciPy, a repeated point gives 0."""
    return np.where(other == 0, 0, width / other)
