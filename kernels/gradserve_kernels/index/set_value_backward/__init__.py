"""Defines the op for the gradients of the slice assignment `x[index] = value`."""

from collections.abc import Sequence
from typing import Literal, NamedTuple

from gradserve_core.checks import (
    check_choice,
    check_dtypes,
    check_shape_option,
)
from gradserve_core.dtypes import DTYPES, Shape, Tensor, TensorType
from gradserve_core.errors import InvalidArgumentError, quote
from gradserve_core.indexing import check_window, view_axes
from gradserve_kernels.runtime.job import Job, Op


class Assignment(NamedTuple):
    """Describes `x[index] = value` for an x of `shape`.

    `window` has the range that the index selects on each axis. The value was broadcast along the
    axes in `summed`.
    """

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
