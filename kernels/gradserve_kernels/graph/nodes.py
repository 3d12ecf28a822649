"""The values of a graph, before anything is computed. Steps and their gradients are built of them.

Nothing here checks or promotes: an operation's operands already agree in dtype, and broadcast.
"""

import itertools
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from gradserve_core.dtypes import MASK, DType, Shape, TensorType
from gradserve_kernels.elementwise import StridedView
from gradserve_kernels.runtime.job import Job
from gradserve_kernels.runtime.lanes import strides_of

_serials = itertools.count()
_COMPARISONS = ("equal", "not_equal", "less", "less_equal")


@dataclass(eq=False, repr=False)
class Node:
    shape: Shape
    dtype: DType
    operands: Sequence["Node"]
    # Nodes run in the order that they were made in.
    serial: int = field(default_factory=_serials.__next__, init=False)
    copy: "Node | None" = field(default=None, init=False)

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def nbytes(self) -> int:
        return self.size * self.dtype.itemsize

    def __add__(self, other: "Node | float") -> "Node":
        return apply("add", self, other)

    def __sub__(self, other: "Node | float") -> "Node":
        return apply("subtract", self, other)

    def __mul__(self, other: "Node | float") -> "Node":
        return apply("multiply", self, other)

    def __truediv__(self, other: "Node | float") -> "Node":
        return apply("divide", self, other)

    def __neg__(self) -> "Node":
        return apply("negative", self)


@dataclass(eq=False, repr=False)
class Input(Node):
    name: str


@dataclass(eq=False, repr=False)
class Constant(Node):
    """One value throughout."""

    value: Any


class Number(Constant):
    """An operand that was written as a number. It is weak: it adopts its partner's dtype."""


@dataclass(eq=False, repr=False)
class View(Node):
    """Of its one operand, which is no view itself."""

    window: StridedView


@dataclass(eq=False, repr=False)
class Pointwise(Node):
    op: str


@dataclass(eq=False, repr=False)
class PartialSums(Node):
    """A few numbers that add up to the sum of its one operand."""


@dataclass(eq=False, repr=False)
class Assigned(Node):
    """A buffer that each operand is written to in turn, in its window."""

    windows: Sequence[StridedView]


@dataclass(eq=False, repr=False)
class Call(Node):
    """The one output of a job, whose inputs are the operands."""

    job: Job


def full(shape: Shape, dtype: DType, value: complex) -> Node:
    return Constant(shape, dtype, (), value)


def apply(op: str, *given: Node | float) -> Node:
    """An op of `pointwise.Instruction`. A number takes the dtype of the node beside it."""
    dtype = next(each.dtype for each in given if isinstance(each, Node))
    nodes = [each if isinstance(each, Node) else full((), dtype, each) for each in given]
    shape = np.broadcast_shapes(*(node.shape for node in nodes))
    if op == "multiply":
        for one, other in (nodes, nodes[::-1]):
            if isinstance(one, Constant) and one.value == 1:
                return broadcast(other, shape)
    if op in _COMPARISONS:
        dtype = MASK
    elif op == "abs" and dtype.kind == "c":
        dtype = np.dtype(f"f{dtype.itemsize // 2}")
    return Pointwise(shape, dtype, nodes, op)


def cast(node: Node, dtype: DType) -> Node:
    """A complex number loses its imaginary part to a real dtype."""
    if node.dtype == dtype:
        return node
    if isinstance(node, Constant) and node.value in (0, 1):
        return full(node.shape, dtype, node.value)
    return Pointwise(node.shape, dtype, [node], "copy")


def conjugate(node: Node) -> Node:
    return apply("conjugate", node) if node.dtype.kind == "c" else node


def keep(node: Node, mask: Node) -> Node:
    """Exactly 0 where the mask is false, even in place of a NaN."""
    return apply("keep", node, cast(mask, node.dtype))


def drop(node: Node, mask: Node) -> Node:
    return apply("drop", node, cast(mask, node.dtype))


def where(mask: Node, x: Node, y: Node | float) -> Node:
    return keep(x, mask) + drop(y if isinstance(y, Node) else full((), x.dtype, y), mask)


def broadcast(node: Node, shape: Shape) -> Node:
    if isinstance(node, Constant):
        return full(shape, node.dtype, node.value)
    return node if node.shape == shape else Pointwise(shape, node.dtype, [node], "copy")


def whole(shape: Shape) -> StridedView:
    return StridedView(shape, tuple(strides_of(shape)))


def window_of(node: Node) -> StridedView:
    return node.window if isinstance(node, View) else whole(node.shape)


def base_of(node: Node) -> Node:
    """The node whose buffer it lies in."""
    return node.operands[0] if isinstance(node, View) else node


def view(node: Node, window: StridedView) -> Node:
    """`window` is into the buffer that `window_of(node)` is into."""
    if isinstance(node, Constant):
        return broadcast(node, window.shape)
    if window == window_of(node):
        return node
    return View(window.shape, node.dtype, [base_of(node)], window)


def dense(node: Node) -> Node:
    """The same value, as all of a C-ordered buffer."""
    if isinstance(node, View):
        pairs = zip(node.shape, node.window.strides, strides_of(node.shape), strict=True)
        is_ordered = all(size == 1 or stride == wanted for size, stride, wanted in pairs)
        if is_ordered and node.size == base_of(node).size:
            return node
    elif not isinstance(node, Constant):
        return node
    node.copy = node.copy or Pointwise(node.shape, node.dtype, [node], "copy")
    return node.copy


def reshape(node: Node, shape: Shape) -> Node:
    if shape == node.shape:
        return node
    return view(node if isinstance(node, Constant) else dense(node), whole(shape))


def transpose(node: Node, axes: Sequence[int]) -> Node:
    shape, strides, start = window_of(node)
    return view(
        node, StridedView(tuple(shape[n] for n in axes), tuple(strides[n] for n in axes), start)
    )


def sliced(window: StridedView, ranges: Sequence[range]) -> StridedView:
    pairs = list(zip(ranges, window.strides, strict=True))
    start = window.start + sum(taken.start * stride for taken, stride in pairs)
    return StridedView(tuple(map(len, ranges)), tuple(taken.step * n for taken, n in pairs), start)


def call(job: Job) -> Node:
    """For a job whose inputs are nodes."""
    (output,) = job.outputs.values()
    return Call(*output, [dense(node) for node in job.inputs.values()], job)


def forward_call(
    family: Any,
    spec: object,
    inputs: Mapping[str, Node],
    out: TensorType,
    scratch: int | None = None,
    work: int | None = None,
) -> Node:
    """`family` is a package of `forward`."""
    return call(Job(family.__name__, spec, inputs, {"out": out}, scratch, work))
