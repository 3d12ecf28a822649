"""Steps that work along one axis and keep it: the scans, softmax and topk."""

from collections.abc import Callable

import numpy as np

from gradserve_core.checks import check_axis, check_flag, check_integer, wrong
from gradserve_core.dtypes import TensorType
from gradserve_kernels.graph.nodes import (
    Node,
    apply,
    call,
    cast,
    forward_call,
    reshape,
    sliced,
    transpose,
    view,
    window_of,
)
from gradserve_kernels.graph.steps.folds import greatest, total
from gradserve_kernels.graph.steps.rules import (
    Result,
    check_real,
    promoted,
    whole_as_int64,
    widened,
)
from gradserve_kernels.index import gather, sort
from gradserve_kernels.index import topk_backward as topk_op
from gradserve_kernels.runtime.lanes import Lanes
from gradserve_kernels.scan import backward as cumprod_op
from gradserve_kernels.scan import forward as scan

INDEX = np.dtype("i8")


def _scanned(x: Node, spec: scan.Scan) -> Node:
    x = whole_as_int64(x)
    return forward_call(scan, spec, {"x": x}, TensorType(x.shape, x.dtype))


def cumprod(
    x: Node,
    axis: int | None = None,
    dim: int | None = None,
    exclusive: bool = False,
    reverse: bool = False,
) -> Result:
    axis = cumprod_op.one_axis(axis, dim, len(x.shape))
    flags = check_flag("exclusive", exclusive), check_flag("reverse", reverse)
    value = _scanned(x, scan.Scan("Products", Lanes.along(x.shape, axis), *flags))
    return Result(value, {"x": lambda g: call(cumprod_op.cumprod(x, g, axis, None, *flags))})


def cumsum(
    x: Node, axis: int | None = None, exclusive: bool = False, reverse: bool = False
) -> Result:
    """With no axis it runs over all elements, as in NumPy."""
    flat = reshape(x, (x.size,)) if axis is None else x
    lanes = Lanes.along(
        flat.shape, check_axis("axis", 0 if axis is None else axis, len(flat.shape))
    )
    ahead = scan.Scan(
        "Sums", lanes, check_flag("exclusive", exclusive), check_flag("reverse", reverse)
    )
    back = ahead._replace(reverse=not reverse)
    return Result(_scanned(flat, ahead), {"x": lambda g: reshape(_scanned(g, back), x.shape)})


def softmax(x: Node, axis: int = -1) -> Result:
    check_real(x)
    (x,), axes = promoted(x, floating=True), [check_axis("axis", axis, len(x.shape))]
    weights = apply("exp", (wide := widened(x)) - greatest(wide, axes))
    out = weights / total(weights, axes)

    def pull(g: Node) -> Node:
        return out * ((wide := widened(g)) - total(wide * out, axes))

    return Result(cast(out, x.dtype), {"x": pull})


def topk(x: Node, k: int, axis: int = -1, largest: bool = True, sorted: bool = True) -> Result:
    """Always sorted. Of equals the first comes first, and NaN counts as the largest."""
    check_real(x)
    check_flag("sorted", sorted)
    axis, shape = check_axis("axis", axis, len(x.shape)), x.shape or (1,)
    lanes = Lanes.along(shape, axis)
    if not 0 <= check_integer("k", k) <= lanes.length:
        raise wrong("k", f"from 0 to {lanes.length}, the length of axis {axis}", k)
    rows = transpose(reshape(widened(x), tuple(lanes)), (0, 2, 1))
    rows = reshape(rows, (lanes.total, lanes.length))
    places = _first_places(rows, k, check_flag("largest", largest))
    picked = TensorType(places.shape, rows.dtype)
    values = forward_call(gather, None, {"x": rows, "indices": places}, picked)

    def arranged(matrix: Node) -> Node:
        stacked = transpose(reshape(matrix, (lanes.slabs, lanes.stride, k)), (0, 2, 1))
        return reshape(stacked, (*shape[:axis], k, *shape[axis + 1 :])[: len(x.shape) or 1 - k])

    indices = arranged(places)
    pull = {"x": lambda g: call(topk_op.topk(indices, g, x.shape, axis=axis))}
    return Result(cast(arranged(values), x.dtype), pull, indices)


def _first_places(rows: Node, k: int, largest: bool) -> Node:
    """A stable sort of the reversed rows, read backward, is a stable descending sort."""
    count, length = rows.shape
    along = range(length)[:: -1 if largest else 1]

    def columns(matrix: Node, taken: range) -> Node:
        return view(matrix, sliced(window_of(matrix), [range(count), taken]))

    costs = rows.size * sort.SCRATCH_PER_ELEMENT, rows.size * sort.WORK_PER_ELEMENT
    order = forward_call(
        sort, None, {"x": columns(rows, along)}, TensorType(rows.shape, INDEX), *costs
    )
    first = columns(order, along[:k])
    return apply("subtract", length - 1, first) if largest else first


STEPS: dict[str, Callable[..., Result]] = {
    step.__name__: step for step in (cumprod, cumsum, softmax, topk)
}
