"""Steps that move elements about."""

import math
from collections.abc import Callable, Sequence

from gradserve_core.checks import check_axes, check_axis, check_integers, check_shape_option, wrong
from gradserve_core.dtypes import Shape
from gradserve_core.errors import InvalidArgumentError
from gradserve_core.indexing import check_window, view_axes
from gradserve_core.ir import Value
from gradserve_core.primitives import index
from gradserve_core.primitives import shape as primitives
from gradserve_core.steps.operands import check_broadcast, in_dtype, promoted


def reshape(x: Value, shape: Sequence[int]) -> Value:
    sizes = check_integers("shape", shape)
    if sizes.count(-1) == 1 and (known := -math.prod(sizes)) > 0:
        sizes[sizes.index(-1)] = x.size // known
    if min(sizes, default=0) < 0 or math.prod(sizes) != x.size:
        raise wrong("shape", f"one that holds x's {list(x.shape)}, with one -1 at most", shape)
    return primitives.reshape(x, check_shape_option("shape", sizes))


def transpose(x: Value, axes: Sequence[int] | None = None) -> Value:
    rank = len(x.shape)
    order = list(range(rank))[::-1] if axes is None else check_axes("axes", axes, rank)
    if len(order) != rank:
        raise wrong("axes", f"a list of all {rank} axes", axes)
    return primitives.transpose(x, order)


def broadcast_to(x: Value, shape: Sequence[int]) -> Value:
    if check_broadcast(x.shape, wanted := check_shape_option("shape", shape)) != wanted:
        raise wrong("shape", f"one that x's {list(x.shape)} broadcasts to", shape)
    return primitives.broadcast(x, wanted)


def concatenate(x: Sequence[Value], axis: int = 0) -> Value:
    parts, axis = promoted(*x), check_axis("axis", axis, len(x[0].shape))
    around = {(part.shape[:axis], part.shape[axis + 1 :], len(part.shape)) for part in parts}
    if len(around) > 1 or not parts[0].shape:
        raise InvalidArgumentError(f"x's shapes must have axis {axis}, and differ only there", "x")
    return index.concatenate(parts, axis)


def _window(shape: Shape, *lists: object) -> tuple[index.Window, Shape, list[bool]]:
    """The window of `x[index]`, its shape, and which axes of that shape a None has inserted."""
    ranges = check_window(shape, *lists[:4])
    axes = view_axes(ranges, len(shape), *lists[4:])
    if not shape and not ranges[0]:
        raise InvalidArgumentError("a 0-d tensor has no empty slice", "axes")
    window = tuple(ranges[n] if n in axes else ranges[n][0] for n in range(len(shape)))
    sizes = tuple(1 if axis is None else len(ranges[axis]) for axis in axes)
    return window, sizes, [axis is None for axis in axes]


def slice(
    x: Value,
    axes: Sequence[int],
    starts: Sequence[int],
    ends: Sequence[int],
    steps: Sequence[int] | None = None,
    decrease_axes: Sequence[int] = (),
    none_axes: Sequence[int] = (),
) -> Value:
    window, shape, _ = _window(x.shape, axes, starts, ends, steps, decrease_axes, none_axes)
    return primitives.reshape(index.take(x, window), shape)


def set_value(
    x: Value,
    value: Value,
    axes: Sequence[int],
    starts: Sequence[int],
    ends: Sequence[int],
    steps: Sequence[int] | None = None,
    decrease_axes: Sequence[int] = (),
    none_axes: Sequence[int] = (),
) -> Value:
    """The value takes x's dtype."""
    window, shape, is_new = _window(x.shape, axes, starts, ends, steps, decrease_axes, none_axes)
    pairs = list(zip(value.shape[::-1], (*shape[::-1], *[1] * len(value.shape)), strict=False))
    if any(own not in (1, size) for own, size in pairs):
        detail = f"value's shape {list(value.shape)} does not broadcast to {list(shape)}"
        raise InvalidArgumentError(detail, "value")
    if value.dtype.kind == "c" and x.dtype.kind != "c":
        raise InvalidArgumentError("value is complex, but x is real", "value")
    kept = [own for own, new in zip(value.shape[::-1], is_new[::-1], strict=False) if not new]
    written = primitives.reshape(in_dtype(value, x.dtype), kept[::-1])
    return index.update(x, [written], [window], False)


STEPS: dict[str, Callable[..., Value]] = {
    step.__name__: step
    for step in (reshape, transpose, broadcast_to, concatenate, slice, set_value)
}
