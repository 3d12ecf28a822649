"""Steps that move elements about. Views cost nothing until a kernel needs them in order."""

import itertools
import math
from collections.abc import Callable, Sequence
from functools import partial

from gradserve_core.checks import (
    check_axes,
    check_axis,
    check_integers,
    check_shape_option,
    wrong,
)
from gradserve_core.dtypes import Shape
from gradserve_core.errors import InvalidArgumentError
from gradserve_kernels.elementwise import StridedView
from gradserve_kernels.graph import nodes
from gradserve_kernels.graph.nodes import Assigned, Node, call, full, view, whole, window_of
from gradserve_kernels.graph.steps.rules import Result, check_broadcast, in_dtype, promoted
from gradserve_kernels.index import set_value_backward as set_value_op


def reshape(x: Node, shape: Sequence[int]) -> Result:
    sizes = check_integers("shape", shape)
    if sizes.count(-1) == 1 and (known := -math.prod(sizes)) > 0:
        sizes[sizes.index(-1)] = x.size // known
    if min(sizes, default=0) < 0 or math.prod(sizes) != x.size:
        raise wrong("shape", f"one that holds x's {list(x.shape)}, with one -1 at most", shape)
    value = nodes.reshape(x, check_shape_option("shape", sizes))
    return Result(value, {"x": lambda g: nodes.reshape(g, x.shape)})


def transpose(x: Node, axes: Sequence[int] | None = None) -> Result:
    rank = len(x.shape)
    order = list(range(rank))[::-1] if axes is None else check_axes("axes", axes, rank)
    if len(order) != rank:
        raise wrong("axes", f"a list of all {rank} axes", axes)
    back = [order.index(axis) for axis in range(rank)]
    return Result(nodes.transpose(x, order), {"x": lambda g: nodes.transpose(g, back)})


def broadcast_to(x: Node, shape: Sequence[int]) -> Result:
    if check_broadcast(x.shape, wanted := check_shape_option("shape", shape)) != wanted:
        raise wrong("shape", f"one that x's {list(x.shape)} broadcasts to", shape)
    return Result(nodes.broadcast(x, wanted), {"x": lambda g: g})


def concatenate(x: Sequence[Node], axis: int = 0) -> Result:
    parts, axis = promoted(*x), check_axis("axis", axis, len(x[0].shape))
    around = {(part.shape[:axis], part.shape[axis + 1 :], len(part.shape)) for part in parts}
    if len(around) > 1 or not parts[0].shape:
        raise InvalidArgumentError(f"x's shapes must have axis {axis}, and differ only there", "x")
    ((before, after, _),) = around
    ends = list(itertools.accumulate([part.shape[axis] for part in parts], initial=0))
    shape = (*before, ends[-1], *after)

    def part_of(window: StridedView, number: int) -> StridedView:
        along = range(ends[number], ends[number + 1])
        return nodes.sliced(window, [*map(range, before), along, *map(range, after)])

    def pull(number: int, g: Node) -> Node:
        return view(g, part_of(window_of(g), number))

    windows = [part_of(whole(shape), number) for number in range(len(parts))]
    pullbacks = {f"x[{number}]": partial(pull, number) for number in range(len(parts))}
    return Result(Assigned(shape, parts[0].dtype, parts, windows), pullbacks)


def _indexer(shape: Shape, *lists: object) -> Callable[[StridedView], StridedView]:
    """From the window of a tensor of that shape to the window of `tensor[index]`."""
    ranges = set_value_op.check_window(shape, *lists[:4])
    axes = set_value_op.view_axes(ranges, len(shape), *lists[4:])

    def index(window: StridedView) -> StridedView:
        sizes, strides, start = nodes.sliced(
            window._replace(strides=window.strides or (0,)), ranges
        )
        if not shape and not ranges[0]:
            raise InvalidArgumentError("a 0-d tensor has no empty slice", "axes")
        return StridedView(
            tuple(1 if axis is None else sizes[axis] for axis in axes),
            tuple(0 if axis is None else strides[axis] for axis in axes),
            start,
        )

    return index


def slice(
    x: Node,
    axes: Sequence[int],
    starts: Sequence[int],
    ends: Sequence[int],
    steps: Sequence[int] | None = None,
    decrease_axes: Sequence[int] = (),
    none_axes: Sequence[int] = (),
) -> Result:
    index = _indexer(x.shape, axes, starts, ends, steps, decrease_axes, none_axes)

    def pull(g: Node) -> Node:
        everything = whole(x.shape)
        return Assigned(
            x.shape, x.dtype, [full((), x.dtype, 0), g], [everything, index(everything)]
        )

    return Result(view(x, index(window_of(x))), {"x": pull})


def set_value(
    x: Node,
    value: Node,
    axes: Sequence[int],
    starts: Sequence[int],
    ends: Sequence[int],
    steps: Sequence[int] | None = None,
    decrease_axes: Sequence[int] = (),
    none_axes: Sequence[int] = (),
) -> Result:
    """The value takes x's dtype."""
    lists = (axes, starts, ends, steps, decrease_axes, none_axes)
    window = _indexer(x.shape, *lists)(whole(x.shape))
    extra = max(0, len(value.shape) - len(window.shape))
    pairs = zip(value.shape[::-1], (*window.shape[::-1], *[1] * extra), strict=False)
    if any(own not in (1, size) for own, size in pairs):
        detail = f"value's shape {list(value.shape)} does not broadcast to {list(window.shape)}"
        raise InvalidArgumentError(detail, "value")
    if value.dtype.kind == "c" and x.dtype.kind != "c":
        raise InvalidArgumentError("value is complex, but x is real", "value")
    written = nodes.reshape(in_dtype(value, x.dtype), value.shape[extra:])
    pullbacks = {
        "x": lambda g: call(set_value_op.set_value(g, *lists, None, ["x"])),
        "value": lambda g: call(set_value_op.set_value(g, *lists, value.shape, ["value"])),
    }
    return Result(Assigned(x.shape, x.dtype, [x, written], [whole(x.shape), window]), pullbacks)


STEPS: dict[str, Callable[..., Result]] = {
    step.__name__: step
    for step in (reshape, transpose, broadcast_to, concatenate, slice, set_value)
}
