"""What a step is, and NumPy's rules for its operands."""

from collections.abc import Callable, Mapping
from typing import NamedTuple, TypeAlias

import numpy as np

from gradserve_core.dtypes import MASK, DType, Shape, promote
from gradserve_core.errors import InvalidArgumentError
from gradserve_kernels.graph.nodes import Node, Number, apply, cast, full

Pullback: TypeAlias = Callable[[Node], Node]


class Result(NamedTuple):
    """A step's parameters of type Node are its operands, and the others its options.

    `pullbacks` has, by operand, the way from the value's gradient to that operand's. What it gives
    may still have a broadcast shape and a promoted dtype. It is called only if it is needed.
    """

    value: Node
    pullbacks: Mapping[str, Pullback] = {}
    indices: Node | None = None


def promoted(*nodes: Node, floating: bool = False) -> list[Node]:
    """In one dtype. With `floating`, integers become float64."""
    dtype = promote(*(n.value if isinstance(n, Number) else n.dtype for n in nodes))
    return [in_dtype(node, promote(dtype, 1.0) if floating else dtype) for node in nodes]


def in_dtype(node: Node, dtype: DType) -> Node:
    if not isinstance(node, Number):
        is_test = dtype == MASK and node.dtype != MASK
        return apply("not_equal", node, 0) if is_test else cast(node, dtype)
    try:
        with np.errstate(over="ignore"):
            return full((), dtype, np.array(node.value, dtype).item())
    except (OverflowError, ValueError) as error:
        raise InvalidArgumentError(f"the number {node.value} does not fit {dtype}") from error


def whole_as_int64(node: Node) -> Node:
    """As NumPy's sums and products are."""
    return cast(node, np.dtype("i8")) if node.dtype.kind in "bi" else node


def widened(node: Node) -> Node:
    """As int64 if it is whole, and as float32 if it has 16 bits."""
    node = whole_as_int64(node)
    return cast(node, np.dtype("f4")) if node.dtype.itemsize == 2 else node


def check_broadcast(*shapes: Shape) -> Shape:
    try:
        return np.broadcast_shapes(*shapes)
    except ValueError as error:
        listed = " and ".join(str(list(shape)) for shape in shapes)
        raise InvalidArgumentError(f"shapes {listed} do not broadcast") from error


def check_real(node: Node) -> None:
    if node.dtype.kind == "c":
        raise InvalidArgumentError("it is not defined for complex numbers; take abs first")


def check_not_mask(node: Node) -> None:
    if node.dtype == MASK:
        raise InvalidArgumentError("it is not defined for masks; use astype first")
