"""Lowers a program to nodes. `LOWERINGS` lists the primitives that need no definition."""

from bisect import bisect
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from operator import itemgetter
from typing import Any

from gradserve_compiler.lowering import factorisations, folds, indexing, kernels, nodes, products
from gradserve_compiler.lowering.nodes import Assigned, Fill, Input, Node, Overwritten, Pointwise
from gradserve_compiler.lowering.schedule import schedule
from gradserve_compiler.reading.reader import Origin
from gradserve_compiler.regions.finder import REGION
from gradserve_compiler.running import Loop, Schedule
from gradserve_compiler.transforms.scan import SCAN
from gradserve_compiler.transforms.simplify import forward_writes
from gradserve_core.dtypes import MASK, TensorType
from gradserve_core.errors import quote
from gradserve_core.ir import Constant, Equation, Primitive, Program, Value
from gradserve_core.primitives import elementwise, index, reduce, shape
from gradserve_core.primitives.elementwise_rules import ELEMENTWISE
from gradserve_kernels import generated
from gradserve_kernels.generated import Generated
from gradserve_kernels.runtime.job import Culprit, Job


def lower(
    program: Program, inputs: Sequence[str], outputs: Sequence[str], origins: Mapping[int, Origin]
) -> Schedule:
    """`inputs` and `outputs` name the buffers of the program's. `origins` are for errors."""
    pairs = zip(program.inputs, inputs, strict=True)
    found: dict[Value, Node] = {x: Input(x.shape, x.dtype, (), name) for x, name in pairs}
    early_reads = _early_reads(program)

    def node_of(value: Value) -> Node:
        if isinstance(value, Constant) and value not in found:
            found[value] = Fill(value.shape, value.dtype, (), value.number, value.slot)
        return found[value]

    # The step that each node stems from, by the serial number of the step's first node.
    steps: list[tuple[int, Origin | None]] = []
    for primitive, operands, params, results, origin in program.equations:
        given = [node_of(each) for each in operands]
        if primitive.name in ELEMENTWISE:
            lowered: Any = Pointwise(results[0].shape, results[0].dtype, given, primitive.name)
        elif primitive is SCAN:
            lowered = _scan(*given, origins=origins, **params)
        elif primitive is REGION:
            lowered = _region(*given, **params)
        else:
            steps.append((nodes.next_serial(), origins.get(origin)))
            lowered = found.get(results[0]) or LOWERINGS[primitive](*given, **params)
        found.update(zip(results, lowered if primitive.has_body else [lowered], strict=True))
        for result in results:
            for read in early_reads.get(result, ()):
                part = _slice(found[result], **read.params)
                found[read.results[0]] = Pointwise(part.shape, part.dtype, [part], "copy", True)

    def step_of(node: Node) -> Culprit | None:
        return culprit_of(steps[bisect(steps, node.serial, key=itemgetter(0)) - 1][1])

    return schedule(dict(zip(outputs, map(node_of, program.outputs), strict=True)), step_of)


def culprit_of(step: Origin | None) -> Culprit | None:
    """The step to name if a kernel finds a fault in the data."""
    return step and Culprit(step.field, f"step {quote(step.name)}, {step.field}")


def _early_reads(program: Program) -> dict[Value, list[Equation]]:
    """The slices that are copied out of a tensor at once, so that it can be updated in place.

    Where they come to half of it, one copy of the whole tensor is cheaper.
    """
    updated = {each.operands[0] for each in program.equations if each.primitive is index.UPDATE}
    reads = defaultdict[Value, list[Equation]](list)
    for equation in program.equations:
        if equation.primitive is index.SLICE and equation.operands[0] in updated:
            reads[equation.operands[0]].append(equation)
    return {
        x: slices
        for x, slices in reads.items()
        if 2 * sum(each.results[0].size for each in slices) < x.size
    }


def _slice(x: Node, window: index.Window) -> Node:
    return nodes.viewed(x, nodes.narrowed(nodes.view_of(x), window))


def _update(x: Node, *values: Node, windows: Sequence[index.Window], adds: bool) -> Node:
    everything = nodes.full_view(x.shape)
    views, written = [nodes.narrowed(everything, each) for each in windows], list(values)
    is_zero = isinstance(x, Fill) and x.slot is None and x.number == 0
    if (is_zero or not adds) and index.tiles(windows, x.shape):
        return Assigned(x.shape, x.dtype, written, views)
    op = "logical_or" if x.dtype == MASK else "add"
    for place in range(is_zero, len(views)) if adds else ():
        old = Overwritten(views[place].shape, x.dtype, (), views[place])
        written[place] = Pointwise(old.shape, x.dtype, [old, values[place]], op)
    return Assigned(x.shape, x.dtype, [x, *written], [everything, *views])


def _scan(
    *operands: Node,
    origins: Mapping[int, Origin],
    body: Program,
    carries: int,
    rows: int,
    count: int,
    reverse: bool,
) -> list[Node]:
    inputs = {f"in{n}": each for n, each in enumerate(operands)}
    types = SCAN.type_rule(body=body, carries=carries, count=count)
    outputs = {f"out{n}": each for n, each in enumerate(types)}
    one_turn = lower(forward_writes(body), list(inputs), list(outputs), origins)
    tables = list(inputs)[carries : carries + rows]
    row_types = {name: TensorType(inputs[name].shape[1:], inputs[name].dtype) for name in tables}
    carried = {f"out{n}": f"in{n}" for n in range(carries)}
    loop = Loop(one_turn, range(count)[:: -1 if reverse else 1], row_types, carried)
    job = Job("", loop, inputs, outputs, loop.scratch, count * one_turn.work)
    # A turn copies its row out of a table, so the table may be any stretch of a buffer.
    return nodes.launch(job, tables)


def _region(
    *operands: Node, kernel: Callable[[], Generated], types: Sequence[TensorType]
) -> list[Node]:
    made = kernel()
    tensors: dict[str, Any] = dict(zip(made.parameters, [*operands, *types], strict=True))
    inputs = {name: tensors.pop(name) for name in made.parameters[: len(operands)]}
    return nodes.launch(Job(generated.__name__, made, inputs, tensors, made.scratch, made.work))


LOWERINGS: dict[Primitive, Callable[..., Any]] = {
    # An elementwise primitive becomes a node of its own name, which `lower` makes by itself.
    **dict.fromkeys(ELEMENTWISE.values(), Pointwise),
    elementwise.CONVERT: nodes.cast,
    shape.RESHAPE: nodes.reshape,
    shape.BROADCAST: nodes.broadcast,
    shape.TRANSPOSE: nodes.transpose,
    index.SLICE: _slice,
    index.UPDATE: _update,
    reduce.SUM: folds.total,
    reduce.MEAN: folds.mean,
    reduce.PROD: folds.product,
    reduce.MAX: folds.greatest,
    reduce.MIN: folds.least,
    **indexing.LOWERINGS,
    **kernels.LOWERINGS,
    **products.LOWERINGS,
    **factorisations.LOWERINGS,
    SCAN: _scan,
}
