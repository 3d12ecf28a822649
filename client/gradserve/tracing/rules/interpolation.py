"""Piecewise linear interpolation, as steps."""

from typing import Any

import numpy as np

from gradserve.tracing.rules.elementwise import in_dtype
from gradserve.tracing.steps import lift, rule_for
from gradserve.tracing.values import Symbolic


@rule_for(np.interp)
def _interp(
    x: Any, xp: Any, fp: Any, left: Any = None, right: Any = None, period: Any = None
) -> Any:
    """At a knot, the slope in x is that of the segment on its right, or else of the last one."""
    x, xp, fp = lift(x), lift(xp), lift(fp)
    if "c" in (x.dtype.kind, xp.dtype.kind):
        raise TypeError("np.interp's x and xp must be real")
    if xp.ndim != 1 or xp.shape != fp.shape or not xp.size:
        raise ValueError("np.interp's xp and fp must be 1-d, not empty, and of one length")
    dtype = "c16" if fp.dtype.kind == "c" else "f8"
    x, xp, fp = in_dtype(x, "f8"), in_dtype(xp, "f8"), in_dtype(fp, dtype)
    if period is not None:
        (x, xp, fp), left, right = _one_period(x, xp, fp, period), None, None
    left, right = fp[0] if left is None else left, fp[-1] if right is None else right
    inside = _between_knots(x, xp, fp) if xp.size > 1 else fp[0]
    return np.where(x < xp[0], left, np.where(x > xp[-1], right, inside))[()]


def _one_period(x: Any, xp: Any, fp: Any, period: Any) -> tuple[Any, Any, Any]:
    """The knots in order within one period, and one more beyond each of its ends."""
    if not isinstance(period, Symbolic) and period == 0:
        raise ValueError("np.interp's period must not be 0")
    period = abs(period)
    order = np.argsort(xp := xp % period)
    xp, fp = xp[order], fp[order]
    xp = np.concatenate([xp[-1:] - period, xp, xp[:1] + period])
    return x % period, xp, np.concatenate([fp[-1:], fp, fp[:1]])


def _between_knots(x: Any, xp: Any, fp: Any) -> Any:
    """Each x is measured from the knot at or before it, so that a knot's own value is exact."""
    widths, is_finite = xp[1:] - xp[:-1], np.isfinite(fp[1:]) & np.isfinite(fp[:-1])
    slopes = np.where((widths != 0) & is_finite, (fp[1:] - fp[:-1]) / widths, 0)
    # Inside a segment with an end that is not finite, that end decides the value.
    overrides = np.where(is_finite, 0, fp[1:] + fp[:-1])
    knot = np.maximum(np.searchsorted(xp, x, "right") - 1, 0)
    segment, distance = np.minimum(knot, xp.size - 2), x - xp[knot]
    return fp[knot] + slopes[segment] * distance + np.where(distance == 0, 0, overrides[segment])
