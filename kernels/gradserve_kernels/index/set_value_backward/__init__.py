"""The gradients of the slice assignment `x[index] = value`."""

from collections import Counter
from collections.abc import Sequence
from typing import Literal, NamedTuple

from gradserve_core.checks import (
    check_axes,
    check_choice,
    check_dtypes,
    check_integers,
    check_shape_option,
    wrong,
)
from gradserve_core.dtypes import DTYPES, Shape, Tensor, TensorType
from gradserve_core.errors import InvalidArgumentError, quote
from gradserve_kernels.runtime.job import Job, Op


class Assignment(NamedTuple):
    """`window` has a range for each axis of `shape`; the value was broadcast along `summed`."""

    shape: Shape
    window: tuple[range, ...]
    summed: tuple[int, ...]


def set_value(
    out_grad: Tensor,
    axes: Sequence[int],
    starts: Sequence[int],
    ends: Sequence[int],
    steps: Sequence[int] | None = None,
    decrease_axes: Sequence[int] = (),
    none_axes: Sequence[int] = (),
    value_shape: Sequence[int] | None = None,
    wrt: Sequence[Literal["x", "value"]] | None = None,
) -> Job:
    """The gradients of `x[index] = value`.

    Axis `axes[i]` gets Python's `slice(starts[i], ends[i], steps[i])`. `decrease_axes` were integer
    indices, and `none_axes` insert a 1 before that axis of x. `x_grad` is `out_grad` with the
    window zeroed. `value_grad` is the window summed to `value_shape`; without that the value was a
    constant, and there is none. `wrt` picks which to compute.
    """
    dtype, rank = check_dtypes(None, out_grad, DTYPES), len(out_grad.shape)
    window = check_window(out_grad.shape, axes, starts, ends, steps)
    view = view_axes(window, rank, decrease_axes, none_axes)
    shapes, assignment = {"x": out_grad.shape}, Assignment(out_grad.shape or (1,), window, ())
    if value_shape is not None:
        shapes["value"] = check_shape_option("value_shape", value_shape)
        assignment = assignment._replace(summed=_broadcast_axes(window, view, shapes["value"]))
    outputs = {
        f"{name}_grad": TensorType(shapes[name], dtype) for name in _wanted(wrt) if name in shapes
    }
    return Job(__name__, assignment, {"out_grad": out_grad}, outputs)


def check_window(
    shape: Shape, axes: object, starts: object, ends: object, steps: object
) -> tuple[range, ...]:
    sliced = check_axes("axes", axes, len(shape))
    steps = [1] * len(sliced) if steps in (None, []) else steps
    bounds = []
    for field, value in {"starts": starts, "ends": ends, "steps": steps}.items():
        bounds.append(check_integers(field, value))
        if len(bounds[-1]) != len(sliced):
            raise wrong(field, f"a list as long as axes, which has {len(sliced)}", value)
    if 0 in bounds[-1]:
        raise wrong("steps", "free of zeros", steps)
    window = [range(size) for size in shape or (1,)]
    for axis, start, end, step in zip(sliced, *bounds, strict=True):
        taken = window[axis][start:end:step]
        # A step that is never taken may be vast, and so may the start of an empty slice.
        window[axis] = (
            taken if len(taken) > 1 else range(taken[0], taken[0] + 1) if taken else range(0)
        )
    return tuple(window)


def view_axes(
    window: tuple[range, ...], rank: int, decrease_axes: object, none_axes: object
) -> list[int | None]:
    """For each axis of `x[index]`, the axis of x that it is, or None if it was inserted."""
    dropped = check_axes("decrease_axes", decrease_axes, rank)
    for axis in dropped:
        if len(window[axis]) != 1:
            detail = (
                f"decrease_axes has {axis}, whose slice takes {len(window[axis])} elements, not 1"
            )
            raise InvalidArgumentError(detail, "decrease_axes")
    inserted = Counter(check_integers("none_axes", none_axes))
    if any(not 0 <= axis <= rank for axis in inserted):
        raise wrong("none_axes", f"from 0 to {rank}", none_axes)
    view: list[int | None] = []
    for axis in range(rank + 1):
        view += [None] * inserted[axis]
        if axis < rank and axis not in dropped:
            view.append(axis)
    return view


def _broadcast_axes(
    window: tuple[range, ...], view: list[int | None], value_shape: Shape
) -> tuple[int, ...]:
    lengths = [1 if axis is None else len(window[axis]) for axis in view]
    kept = set()
    for back, size in enumerate(reversed(value_shape), 1):
        if size == 1:
            continue
        if back > len(view) or size != lengths[-back]:
            detail = (
                f"value_shape {list(value_shape)} does not broadcast to x[index]'s {quote(lengths)}"
            )
            raise InvalidArgumentError(detail, "value_shape")
        kept.add(view[-back])
    return tuple(axis for axis in range(len(window)) if axis not in kept)


def _wanted(wrt: object) -> list[str]:
    names = ["x", "value"]
    if wrt is None:
        return names
    given = wrt if isinstance(wrt, list | tuple) else [wrt]
    chosen = {check_choice("wrt", name, names) for name in given}
    return [name for name in names if name in chosen]


_EXAMPLE = {"axes": [1], "starts": [0], "ends": [3], "steps": [2], "value_shape": [2]}
OPS = (
    Op(
        "set_value",
        set_value,
        DTYPES,
        {"out_grad": [[1, 2, 3], [4, 5, 6]], **_EXAMPLE},
        ("x_grad", "value_grad"),
    ),
)
