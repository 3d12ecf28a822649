"""Chooses which elementwise nodes are inlined into their users, and writes their bytecode."""

from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from gradserve_compiler.lowering.nodes import (
    Fill,
    Launched,
    Node,
    Pointwise,
    View,
    base_of,
    view_of,
)
from gradserve_core.dtypes import MASK, DType, Shape
from gradserve_kernels import elementwise
from gradserve_kernels.elementwise import Bytecode, Instruction, Operand, StridedView, machine_for

# A node with several users is computed anew in each if it is no more than this.
MOST_REPEATED_READS, MOST_REPEATED_INSTRUCTIONS = 2, 6
# Up to this size, a launch costs more than computing a broadcast node for each element.
SMALL = 1 << 14


class _Line(NamedTuple):
    """An `Instruction` whose operand may still be a node."""

    op: str
    operand: Node | int
    is_swapped: bool
    dtype: DType


class Expression(NamedTuple):
    """A tree of elementwise nodes. `depth` is how many places of the machine's stack it needs."""

    machine: DType
    lines: tuple[_Line, ...]
    leaves: tuple[Node, ...]
    depth: int = 0

    @property
    def reads(self) -> dict[str, Node]:
        """The bytecode's inputs."""
        numbered = enumerate(self.leaves)
        return {str(n): base_of(leaf) for n, leaf in numbered if not isinstance(leaf, Fill)}

    def bytecode(self, target: StridedView, dtype: DType, is_summed: bool = False) -> Bytecode:
        numbers = {leaf: number for number, leaf in enumerate(self.leaves)}
        code = tuple(
            Instruction(op, operand if isinstance(operand, int) else numbers[operand], swap, to)
            for op, operand, swap, to in self.lines
        )
        operands = tuple(_operand(leaf, target.shape) for leaf in numbers)
        return Bytecode(self.machine, code, operands, target, dtype, is_summed)


class Fusion:
    """`nodes` are in running order. `outputs` get buffers whatever else happens."""

    def __init__(self, nodes: Sequence[Node], outputs: Sequence[Node]) -> None:
        self._users = Counter(operand for node in nodes for operand in node.operands)
        users = (node for node in nodes if isinstance(node, Launched | View))
        self._stored = {*outputs, *(operand for node in users for operand in node.operands)}
        self.expressions: dict[Node, Expression] = {}
        for node in nodes:
            if isinstance(node, Pointwise):
                self.expressions[node] = self._join(node)
                if node.is_stored:
                    self._stored.add(node)

    def machine_of(self, node: Node) -> DType:
        """The dtype in which the node is computed, or in which it would be loaded."""
        found = self.expressions.get(node)
        return found.machine if found else machine_for(node.dtype)

    def operand(self, node: Node, machine: DType, size: int) -> Expression:
        """How bytecode over `size` elements gets the node: by computing it, or by loading it."""
        expression = self.expressions.get(node)
        if expression is None or node in self._stored or expression.machine != machine:
            return _loading(node, machine)
        only_copies = all(line.op in ("load", "copy") for line in expression.lines)
        is_repeated_along = node.size < size and size > SMALL and not only_copies
        if is_repeated_along or (self._users[node] > 1 and not _is_cheap(expression)):
            return _loading(node, machine)
        return expression

    def _join(self, node: Pointwise) -> Expression:
        machine = self._machine_for(node)
        parts = [self.operand(operand, machine, node.size) for operand in node.operands]
        while not _fits(joined := _combined(node, parts)):
            longest = max(range(len(parts)), key=lambda n: len(parts[n].lines))
            self._stored.add(node.operands[longest])
            parts[longest] = _loading(node.operands[longest], machine)
        return joined

    def _machine_for(self, node: Pointwise) -> DType:
        """A mask fits any real machine, so it stays in that of the numbers that were compared."""
        for each in [node] if node.op == "copy" else node.operands:
            if each.dtype != MASK:
                return machine_for(each.dtype)
        if node.operands[0].dtype != MASK:
            return machine_for(node.operands[0].dtype)
        machines = (self.machine_of(each) for each in node.operands if each in self.expressions)
        return next((each for each in machines if each.kind != "c"), np.dtype("f4"))


def _loading(node: Node, machine: DType) -> Expression:
    return Expression(machine, (_Line("load", node, False, node.dtype),), (node,))


def _combined(node: Pointwise, parts: list[Expression]) -> Expression:
    leaves = tuple(dict.fromkeys(leaf for part in parts for leaf in part.leaves))
    last = _Line(node.op, elementwise.NOTHING, False, node.dtype)
    if elementwise.takes_stack(node.op):
        depth = max(len(parts), *(place + part.depth for place, part in enumerate(parts)))
        lines = tuple(line for part in parts for line in part.lines)
        return Expression(parts[0].machine, (*lines, last), leaves, depth)
    first, *others = sorted(parts, key=lambda part: (-part.depth, -len(part.lines)))
    lines, depth, last = first.lines, first.depth, last._replace(is_swapped=first is not parts[0])
    for second in others:
        if len(second.lines) == 1:
            last = last._replace(operand=second.lines[0].operand)
        else:
            lines, depth = lines + second.lines, max(depth, second.depth + 1)
            # The second is on top by then, and the first lies under it.
            last = last._replace(operand=elementwise.STACK, is_swapped=not last.is_swapped)
    return Expression(first.machine, (*lines, last), leaves, depth)


def _is_cheap(expression: Expression) -> bool:
    return (
        len(expression.lines) <= MOST_REPEATED_INSTRUCTIONS
        and len(expression.reads) <= MOST_REPEATED_READS
        and all(elementwise.work_of(line.op) < elementwise.LOOPED_WORK for line in expression.lines)
    )


def _fits(expression: Expression) -> bool:
    return (
        len(expression.lines) <= elementwise.MOST_INSTRUCTIONS
        and len(expression.leaves) <= elementwise.MOST_OPERANDS
        and expression.depth <= elementwise.STACK_DEPTH
    )


def _operand(leaf: Node, shape: Shape) -> Operand:
    if isinstance(leaf, Fill):
        return Operand(leaf.dtype, None, leaf.number, leaf.slot)
    own, strides, start = view_of(leaf)
    kept = [0 if size == 1 else stride for size, stride in zip(own, strides, strict=True)]
    return Operand(leaf.dtype, StridedView(shape, (*[0] * (len(shape) - len(own)), *kept), start))
