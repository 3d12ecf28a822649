"""Says which equations a region may hold, and why it may not hold the others."""

import math
from typing import Protocol

from gradserve_compiler.regions.rows import (
    VIEWS,
    Link,
    are_adjacent,
    body_links,
    is_arange,
    row_count,
    tensors_of,
)
from gradserve_core.dtypes import UINT64, DType
from gradserve_core.ir import Equation
from gradserve_core.primitives import elementwise, index, reduce, scan
from gradserve_core.primitives.elementwise_rules import Elementwise
from gradserve_core.primitives.gather import GATHER, SCATTER_ADD
from gradserve_core.primitives.linalg import DOT
from gradserve_core.primitives.running_max import CUMMAX

REDUCTIONS = (reduce.SUM, reduce.MEAN, reduce.PROD, reduce.MAX, reduce.MIN, DOT)
CUMULATIVE = (scan.CUMSUM, scan.CUMPROD, CUMMAX, scan.CUMPROD_VJP, scan.LINEAR_RECURRENCE)
_OTHERS = (elementwise.CONVERT, index.UPDATE, GATHER, reduce.REDUCTION_VJP)
# A row may have this many multiply-adds, or this many for each element of its longest tensor.
MOST_MULTIPLY_ADDS, MOST_PER_ELEMENT = 512, 4
# Each element of a table looks through this many indices at most for those that name it.
MOST_SCATTERED = 8
# A product of this many mantissas is still a normal float64.
MOST_MANTISSAS = 1000


class Limits(Protocol):
    @property
    def most_row(self) -> int:
        """The most elements of one tensor in a row."""

    @property
    def most_apart_row(self) -> int:
        """The same, if a row's elements lie apart."""

    @property
    def most_apart_scan(self) -> int:
        """The most elements in a row of a cumulative step, if they lie apart in memory."""

    @property
    def most_only_row(self) -> int:
        """The same, if there is only one row."""

    def has(self, function: str, dtype: DType) -> bool: ...


def why_never(equation: Equation, limits: Limits) -> str:
    """It is empty if a region with the right rows could hold the equation."""
    primitive, tensors = equation.primitive, tensors_of(equation)
    if any(x.dtype.kind == "c" or x.dtype == UINT64 for x in tensors):
        return "generated kernels have no complex numbers or uint64"
    if not all(x.size for x in tensors):
        return "it has an empty tensor"
    if primitive.has_body:
        reasons = (why_never(each, limits) for each in equation.params["body"].equations)
        return next(
            (f"its body has a step that cannot be generated: {x}" for x in reasons if x), ""
        )
    if isinstance(primitive, Elementwise):
        is_had = limits.has(primitive.name, tensors[0].dtype)
        return "" if is_had else f"{primitive.name} has no generated form on this device"
    if is_large_product(equation):
        return "BLAS is faster for a product of this size"
    if primitive is SCATTER_ADD and tensors[1].shape[1] <= MOST_SCATTERED:
        return ""
    if primitive is reduce.REDUCTION_VJP and not _has_definition(equation):
        return "only its own kernel has the range that this gradient needs"
    is_had = primitive in (*VIEWS, *REDUCTIONS, *CUMULATIVE, *_OTHERS)
    return "" if is_had else f"{primitive.name} has a kernel of its own"


def why_not(equation: Equation, link: Link | None, limits: Limits) -> str:
    """It is empty if a region with these rows may hold the equation."""
    if link is None:
        return "it mixes the rows"
    primitive, pairs = equation.primitive, list(zip(tensors_of(equation), link.rows, strict=True))
    if primitive in VIEWS or is_arange(equation):
        return ""
    if primitive.has_body:
        links = body_links(equation, link)
        for each in equation.params["body"].equations:
            if each.results[0] not in links and is_pointwise(each):
                # Only the elements that a row asks for are computed.
                continue
            shared = Link(((),) * len(tensors_of(each)))
            if reason := why_not(each, links.get(each.results[0], shared), limits):
                return reason
        pairs = pairs[: equation.params["carries"]]
    elif primitive is GATHER:
        pairs = pairs[1:]
    most_apart = limits.most_apart_scan if primitive in CUMULATIVE else limits.most_apart_row
    sizes = [0]
    for x, rows in pairs:
        if rows is not None:
            sizes.append(size := x.size // row_count(rows))
            # A product's factor is often a transposed view, whose shape says nothing of memory.
            is_apart = primitive is not DOT and are_adjacent(x, rows)
            most = most_apart if is_apart else limits.most_row
            if size > (most if rows else limits.most_only_row):
                return f"its rows would have {size:,} elements, which is too many"
    if primitive is DOT:
        (x, y), count = equation.operands, max(row_count(rows or ()) for rows in link.rows)
        if x.size * y.shape[2] // count > max(MOST_MULTIPLY_ADDS, MOST_PER_ELEMENT * max(sizes)):
            return "each of its rows would have too many products"
    return ""


def _has_definition(equation: Equation) -> bool:
    """Only the fixed kernels have the range for other norms, and for the longest products."""
    params, (x, _) = equation.params, equation.operands
    if params["op"] == "prod":
        return x.dtype.kind != "i" and reduce.lane_length(x.shape, params["axes"]) <= MOST_MANTISSAS
    return params["op"] != "p_norm" or params["porder"] in (1, 2, math.inf, -math.inf)


def is_large_product(equation: Equation) -> bool:
    if equation.primitive is not DOT:
        return False
    x, y = equation.operands
    least, middle, _ = sorted([*x.shape[1:], y.shape[2]])
    return least > MOST_PER_ELEMENT and least * middle > MOST_MULTIPLY_ADDS


def is_pointwise(equation: Equation) -> bool:
    return isinstance(equation.primitive, Elementwise) or equation.primitive is elementwise.CONVERT
