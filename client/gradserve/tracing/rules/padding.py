"""np.pad, as steps. It pads one axis after another, as NumPy does."""

from collections.abc import Callable
from typing import Any

import numpy as np

from gradserve.tracing.rules.copies import astype, copied
from gradserve.tracing.rules.creation import filled
from gradserve.tracing.rules.joining import check_plain, concatenate, picked
from gradserve.tracing.rules.shapes import along, spread
from gradserve.tracing.steps import lift, rule_for
from gradserve.tracing.values import Symbolic, Traced
from gradserve_core.dtypes import Shape
from gradserve_core.errors import TraceError

_STATISTICS: dict[str, Callable[..., Any]] = {
    "maximum": np.max,
    "minimum": np.min,
    "mean": np.mean,
    "median": np.median,
}
# By mode: its one option, and that option's default.
_OPTIONS: dict[str, tuple[str, Any]] = {
    "constant": ("constant_values", 0),
    "linear_ramp": ("end_values", 0),
    **dict.fromkeys(["reflect", "symmetric"], ("reflect_type", "even")),
    **dict.fromkeys(["edge", "wrap", "empty"], ("", 0)),
    **dict.fromkeys(_STATISTICS, ("stat_length", None)),
}


@rule_for(np.pad)
def _pad(array: Any, pad_width: Any, mode: Any = "constant", **kwargs: Any) -> Traced:
    if callable(mode):
        raise TraceError("np.pad cannot be traced with a function as its mode; use np.concatenate")
    if mode not in _OPTIONS:
        raise ValueError(f"mode {mode!r} is not supported")
    name, default = _OPTIONS[mode]
    if unknown := set(kwargs) - {name}:
        raise ValueError(f"unsupported keyword arguments for mode {mode!r}: {unknown}")
    x, given = lift(array), kwargs.get(name, default)
    settings = np.broadcast_to(given, (x.ndim, 2))
    for axis, widths in enumerate(_widths(pad_width, x.ndim)):
        if not (x.shape[axis] or mode in ("constant", "empty")) and any(widths):
            raise ValueError(f"can't extend empty axis {axis} in mode {mode!r}")
        if any(widths):
            before, after = (
                [_border(x, axis, side, width, mode, settings[axis, side])] if width else []
                for side, width in enumerate(widths)
            )
            x = concatenate([*before, x, *after], axis)
    return copied(x)


def _widths(pad_width: Any, rank: int) -> list[list[int]]:
    check_plain("np.pad", "width", pad_width)
    if isinstance(pad_width, dict):
        by_axis, pad_width = pad_width, np.zeros((rank, 2), int)
        for axis, pair in by_axis.items():
            pad_width[axis] = pair
    widths = np.asarray(pad_width)
    if widths.dtype.kind != "i":
        raise TypeError("`pad_width` must be of integral type.")
    if (widths < 0).any():
        raise ValueError("index can't contain negative values")
    return list(np.broadcast_to(widths, (rank, 2)).tolist())


def _border(x: Traced, axis: int, side: int, width: int, mode: Any, setting: Any) -> Any:
    """What goes before x along the axis if `side` is 0, and after it if that is 1."""
    shape: Shape = (*x.shape[:axis], width, *x.shape[axis + 1 :])
    if mode in ("constant", "empty"):
        return filled(shape, setting, x.dtype)
    if isinstance(setting, Symbolic) and mode != "linear_ramp":
        raise TraceError(f"np.pad cannot take a traced {_OPTIONS[mode][0]}; pass a plain one")
    length, edge = x.shape[axis], x[along(axis, slice(-1, None) if side else slice(1))]
    if mode == "edge":
        return spread(edge, shape)
    if mode == "linear_ramp":
        ramp = np.linspace(setting, edge.squeeze(axis), width, False, dtype=x.dtype, axis=axis)
        return np.flip(ramp, axis) if side else ramp
    if mode in _STATISTICS:
        count = length if setting is None else min(round(setting), length)
        near = x[along(axis, slice(length - count, None) if side else slice(count))]
        found = _STATISTICS[mode](near, axis, keepdims=True)
        is_rounded = x.dtype.kind in "iu" and found.dtype != x.dtype
        return filled(shape, np.rint(found) if is_rounded else found, x.dtype)
    positions = np.pad(np.arange(length), width, mode)
    mirrored = picked(x, positions[-width:] if side else positions[:width], axis)
    if setting != "odd":
        return mirrored
    if width > length - (mode == "reflect") and length > 1:
        detail = "np.pad with reflect_type='odd' cannot be traced for a width beyond the array's"
        raise TraceError(f"{detail}; pad in several calls")
    return astype(2 * edge - mirrored, x.dtype, copy=False)
