"""Decides which elementwise nodes get a buffer, and joins the others into their users' programs."""

from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

from gradserve_core.dtypes import DType, Shape
from gradserve_kernels import elementwise as pointwise
from gradserve_kernels.elementwise import Instruction, Operand, Program, StridedView, machine_for
from gradserve_kernels.graph.nodes import Call, Constant, Node, Pointwise, View, base_of, window_of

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
    machine: DType
    lines: tuple[_Line, ...]
    depth: int = 0

    @property
    def leaves(self) -> list[Node]:
        operands = (line.operand for line in self.lines)
        return list(dict.fromkeys(each for each in operands if isinstance(each, Node)))

    @property
    def reads(self) -> dict[str, Node]:
        """The program's inputs."""
        numbered = enumerate(self.leaves)
        return {str(n): base_of(leaf) for n, leaf in numbered if not isinstance(leaf, Constant)}

    def program(self, target: StridedView, dtype: DType, is_summed: bool = False) -> Program:
        numbers = {leaf: number for number, leaf in enumerate(self.leaves)}
        code = tuple(
            Instruction(op, operand if isinstance(operand, int) else numbers[operand], swap, to)
            for op, operand, swap, to in self.lines
        )
        operands = tuple(_operand(leaf, target.shape) for leaf in numbers)
        return Program(self.machine, code, operands, target, dtype, is_summed)


class Fusion:
    """Of `nodes`, which are in running order. `outputs` get buffers whatever else happens."""

    def __init__(self, nodes: Sequence[Node], outputs: Sequence[Node]) -> None:
        self._users = Counter(operand for node in nodes for operand in node.operands)
        users = (node for node in nodes if isinstance(node, Call | View))
        self._stored = {*outputs, *(operand for node in users for operand in node.operands)}
        self.expressions: dict[Node, Expression] = {}
        for node in nodes:
            if isinstance(node, Pointwise):
                self.expressions[node] = self._join(node)

    def operand(self, node: Node, machine: DType, size: int) -> Expression:
        """How a program over `size` elements gets the node: by computing it, or by loading it."""
        expression = self.expressions.get(node)
        if expression is None or node in self._stored or expression.machine != machine:
            return _loading(node, machine)
        only_copies = all(line.op in ("load", "copy") for line in expression.lines)
        is_cheap = (
            len(expression.reads) <= MOST_REPEATED_READS
            and len(expression.lines) <= MOST_REPEATED_INSTRUCTIONS
        )
        is_repeated_along = node.size < size and size > SMALL and not only_copies
        if is_repeated_along or (self._users[node] > 1 and not is_cheap):
            return _loading(node, machine)
        return expression

    def _join(self, node: Pointwise) -> Expression:
        machine = machine_for(node.dtype if node.op == "copy" else node.operands[0].dtype)
        parts = [self.operand(operand, machine, node.size) for operand in node.operands]
        while not _fits(joined := _combined(node, parts)):
            longest = max(range(len(parts)), key=lambda n: len(parts[n].lines))
            self._stored.add(node.operands[longest])
            parts[longest] = _loading(node.operands[longest], machine)
        return joined


def _loading(node: Node, machine: DType) -> Expression:
    return Expression(machine, (_Line("load", node, False, node.dtype),))


def _combined(node: Pointwise, parts: list[Expression]) -> Expression:
    first, *others = sorted(parts, key=lambda part: (-part.depth, -len(part.lines)))
    lines, depth, operand = first.lines, first.depth, pointwise.NOTHING
    last = _Line(node.op, operand, first is not parts[0], node.dtype)
    for second in others:
        if len(second.lines) == 1:
            last = last._replace(operand=second.lines[0].operand)
        else:
            lines, depth = lines + second.lines, max(depth, second.depth + 1)
            # The second is held by then, and the first is on the stack.
            last = last._replace(operand=pointwise.STACK, is_swapped=not last.is_swapped)
    return Expression(first.machine, (*lines, last), depth)


def _fits(expression: Expression) -> bool:
    return (
        len(expression.lines) <= pointwise.MOST_INSTRUCTIONS
        and len(expression.leaves) <= pointwise.MOST_OPERANDS
        and expression.depth <= pointwise.STACK_DEPTH
    )


def _operand(leaf: Node, shape: Shape) -> Operand:
    if isinstance(leaf, Constant):
        return Operand(leaf.dtype, None, leaf.value)
    own, strides, start = window_of(leaf)
    kept = [0 if size == 1 else stride for size, stride in zip(own, strides, strict=True)]
    return Operand(leaf.dtype, StridedView(shape, (*[0] * (len(shape) - len(own)), *kept), start))
