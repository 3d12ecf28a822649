"""Lowers gathers, scatters, sorting and searching to their kernels."""

from collections.abc import Callable
from typing import Any

from gradserve_compiler.lowering import nodes
from gradserve_compiler.lowering.folds import widened
from gradserve_compiler.lowering.nodes import Fill, Node, Pointwise, cast, reshape, run_kernel
from gradserve_core.dtypes import INTEGERS, TensorType
from gradserve_core.ir import Primitive
from gradserve_core.primitives import order
from gradserve_core.primitives.gather import CHECKED_INDICES, GATHER, SCATTER_ADD, SCATTER_MAX
from gradserve_core.primitives.index import INDEX
from gradserve_kernels.index import check, scatter, search, select, sort
from gradserve_kernels.index import gather as gathering
from gradserve_kernels.index.scatter import plan as scatter_plan
from gradserve_kernels.index.select import plan as select_plan
from gradserve_kernels.runtime.job import GRANULE
from gradserve_kernels.runtime.lanes import Lanes

# Radix selection has counters for each row, which would outweigh a row shorter than this.
LEAST_RADIX_LENGTH = 512


def checked_indices(indices: Node, length: int, wraps: bool, fault: str) -> Node:
    given = {"indices": indices if indices.dtype in INTEGERS else cast(indices, INDEX)}
    out = TensorType(indices.shape, INDEX)
    return run_kernel(check, check.Bounds(length, wraps, fault), given, out, GRANULE)


def gather(x: Node, indices: Node, is_unique: bool = False) -> Node:
    out = TensorType((*x.shape[:2], indices.shape[1], x.shape[3]), x.dtype)
    # Only what is picked counts as work, however large the table is.
    return run_kernel(gathering, None, {"x": x, "indices": indices}, out, 0, out.nbytes // 2)


def _scatter(op: scatter.Op, x: Node, indices: Node, rows: int) -> Node:
    wide = widened(x)
    out = TensorType((*x.shape[:2], rows, x.shape[3]), wide.dtype)
    scratch = scatter_plan.scratch_bytes(op, scatter.Sizes.of(wide, out)) if out.size else 0
    return cast(run_kernel(scatter, op, {"x": wide, "indices": indices}, out, scratch), x.dtype)


def searched(table: Node, values: Node, is_right: bool) -> Node:
    if not table.size:
        return Fill(values.shape, INDEX, (), 0)
    given, work = {"table": table, "values": values}, values.size * table.shape[1].bit_length()
    return run_kernel(search, is_right, given, TensorType(values.shape, INDEX), 0, work)


def top_indices(x: Node, k: int, largest: bool) -> Node:
    lanes = Lanes.along(x.shape, len(x.shape) - 1)
    rows, length, shape = reshape(x, (lanes.total, lanes.length)), lanes.length, (*x.shape[:-1], k)
    if not (k and x.size):
        return Fill(shape, INDEX, (), 0)
    if k > select.FEW and (length < LEAST_RADIX_LENGTH or 8 * k > length):
        return reshape(_first_sorted(rows, k, largest), shape)
    scratch = select_plan.scratch_bytes(lanes.total, length, k)
    found = run_kernel(select, largest, {"x": rows}, TensorType((lanes.total, k), INDEX), scratch)
    if k > select.FEW:
        # They are put in order of position first, which the stable sort then keeps among equals.
        found = _picked(found, _first_sorted(found, k, False))
        found = _picked(found, _first_sorted(_picked(rows, found), k, largest))
    return reshape(found, shape)


def _first_sorted(rows: Node, k: int, largest: bool) -> Node:
    """A stable sort of the reversed rows, read backward, is a stable descending sort."""
    count, length = rows.shape
    along = range(length)[:: -1 if largest else 1]

    def columns(matrix: Node, taken: range) -> Node:
        return nodes.viewed(matrix, nodes.narrowed(nodes.view_of(matrix), (range(count), taken)))

    costs = sort.scratch_bytes(count, length), rows.size * sort.WORK_PER_ELEMENT
    positions = run_kernel(
        sort, None, {"x": columns(rows, along)}, TensorType(rows.shape, INDEX), *costs
    )
    first = columns(positions, along[:k])
    if largest:
        return Pointwise(first.shape, INDEX, [Fill((), INDEX, (), length - 1), first], "subtract")
    return first


def _picked(rows: Node, indices: Node) -> Node:
    return reshape(gather(reshape(rows, (1, *rows.shape, 1)), indices), indices.shape)


LOWERINGS: dict[Primitive, Callable[..., Any]] = {
    CHECKED_INDICES: checked_indices,
    GATHER: gather,
    SCATTER_ADD: lambda x, indices, rows, is_unique: _scatter(
        "put" if is_unique else "add", x, indices, rows
    ),
    SCATTER_MAX: lambda x, indices, rows: _scatter("max", x, indices, rows),
    order.SEARCH: searched,
    order.TOP_INDICES: top_indices,
}
