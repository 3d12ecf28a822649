"""Lowers scans, gradients of reductions, sorting and matrix products to their kernels."""

from typing import Any

import numpy as np

from gradserve_compiler.lowering import nodes
from gradserve_compiler.lowering.folds import total, widened
from gradserve_compiler.lowering.nodes import Fill, Node, Pointwise, cast, reshape, run_kernel
from gradserve_core.dtypes import Shape, TensorType
from gradserve_core.primitives.index import INDEX
from gradserve_kernels.index import gather as gathering
from gradserve_kernels.index import sort, topk_backward
from gradserve_kernels.linalg import matmul
from gradserve_kernels.reduce import backward as reduce_backward
from gradserve_kernels.runtime.lanes import Lanes
from gradserve_kernels.scan import backward as scan_backward
from gradserve_kernels.scan import forward as scan

_REDUCTION_CHECKS = {op.name: op.check for op in reduce_backward.OPS}


def cumulative(monoid: Any, x: Node, axis: int, exclusive: bool, reverse: bool) -> Node:
    spec = scan.Scan(monoid, Lanes.along(x.shape, axis), exclusive, reverse)
    return run_kernel(scan, spec, {"x": x}, TensorType(x.shape, x.dtype))


def linear_recurrence(a: Node, b: Node, axis: int, reverse: bool) -> Node:
    dtype = np.dtype("c16") if a.dtype.kind == "c" else a.dtype
    spec = scan.Scan("Recurrence", Lanes.along(a.shape, axis), False, reverse)
    inputs = {"x": cast(a, dtype), "addend": cast(b, dtype)}
    return cast(run_kernel(scan, spec, inputs, TensorType(a.shape, dtype)), a.dtype)


def cumprod_vjp(x: Node, g: Node, **params: Any) -> Node:
    return nodes.launch(scan_backward.cumprod(_conjugated(x), g, **params))[0]


def reduction_vjp(x: Node, g: Node, op: str, axes: Shape, **options: Any) -> Node:
    return nodes.launch(_REDUCTION_CHECKS[op](_conjugated(x), g, axis=list(axes), **options))[0]


def _conjugated(x: Node) -> Node:
    """The single ops' kernels conjugate x, and a transpose does not, so this undoes it."""
    return nodes.unary("conjugate", x) if x.dtype.kind == "c" else x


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


def dot(x: Node, y: Node) -> Node:
    (count, m, k), n = x.shape, y.shape[2]
    if k == 0:
        return Fill((count, m, n), x.dtype, (), 0)
    if x.dtype.kind == "i":
        # BLAS has no integers.
        factors = [reshape(x, (count, m, k, 1)), reshape(y, (count, 1, k, n))]
        products = Pointwise((count, m, k, n), x.dtype, factors, "multiply")
        return reshape(total(products, (2,)), (count, m, n))
    flipped = [nodes.transpose(each, (0, 2, 1)) for each in (y, x)]
    # BLAS gets C-ordered factors. (y.T @ x.T).T may have far less to copy than x @ y.
    if _copied(flipped) + count * m * n < _copied([x, y]):
        return nodes.transpose(dot(*flipped), (0, 2, 1))
    product, out = matmul.Product(count, m, k, n, x.dtype), TensorType((count, m, n), x.dtype)
    return run_kernel(matmul, product, {"x": x, "y": y}, out, product.scratch, product.work)


def _copied(factors: list[Node]) -> int:
    return sum(each.size for each in factors if not nodes.is_dense(each))
