"""Lowers gathers, scatters and sorting to their kernels."""

from collections.abc import Callable
from typing import Any

from gradserve_compiler.lowering import nodes
from gradserve_compiler.lowering.folds import widened
from gradserve_compiler.lowering.nodes import Fill, Node, Pointwise, cast, reshape, run_kernel
from gradserve_core.dtypes import TensorType
from gradserve_core.ir import Primitive
from gradserve_core.primitives import index
from gradserve_core.primitives.index import INDEX
from gradserve_kernels.index import gather as gathering
from gradserve_kernels.index import sort, topk_backward
from gradserve_kernels.runtime.lanes import Lanes


def top_indices(x: Node, k: int, largest: bool) -> Node:
    """A stable sort of the reversed rows, read backward, is a stable descending sort."""
    rows = _as_rows(x)
    count, length = rows.shape
    along = range(length)[:: -1 if largest else 1]

    def columns(matrix: Node, taken: range) -> Node:
        return nodes.viewed(matrix, nodes.narrowed(nodes.view_of(matrix), (range(count), taken)))

    costs = rows.size * sort.SCRATCH_PER_ELEMENT, rows.size * sort.WORK_PER_ELEMENT
    order = run_kernel(
        sort, None, {"x": columns(rows, along)}, TensorType(rows.shape, INDEX), *costs
    )
    first = columns(order, along[:k])
    if largest:
        first = Pointwise(first.shape, INDEX, [Fill((), INDEX, (), length - 1), first], "subtract")
    return reshape(first, (*x.shape[:-1], k))


def gather(x: Node, indices: Node) -> Node:
    rows, places = _as_rows(widened(x)), _as_rows(indices)
    picked = TensorType(places.shape, rows.dtype)
    found = run_kernel(gathering, None, {"x": rows, "indices": places}, picked)
    return reshape(cast(found, x.dtype), indices.shape)


def scatter(x: Node, indices: Node, length: int) -> Node:
    return nodes.launch(topk_backward.topk(indices, x, (*x.shape[:-1], length)))[0]


def _as_rows(x: Node) -> Node:
    lanes = Lanes.along(x.shape, len(x.shape) - 1)
    return reshape(x, (lanes.total, lanes.length))


LOWERINGS: dict[Primitive, Callable[..., Any]] = {
    index.TOP_INDICES: top_indices,
    index.GATHER: gather,
    index.SCATTER: scatter,
}
