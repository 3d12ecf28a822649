"""Turns nodes into kernel calls, and gives each buffer a name and a lifetime."""

import math
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import NamedTuple

from gradserve_compiler.lowering.fuse import Expression, Fusion
from gradserve_compiler.lowering.nodes import (
    Assigned,
    FurtherOutput,
    Input,
    Launched,
    Node,
    Overwritten,
    PartialSums,
    Pointwise,
    View,
    base_of,
    dense,
    full_view,
    is_dense,
    unary,
)
from gradserve_compiler.lowering.sharing import SharedBytecode
from gradserve_compiler.running import KernelCall, Loop, Schedule
from gradserve_core.dtypes import TensorType
from gradserve_kernels import elementwise
from gradserve_kernels.elementwise import Bytecode, StridedView, machine_for
from gradserve_kernels.generated import Generated
from gradserve_kernels.runtime.job import GRANULE, Culprit, Job


class _Entry(NamedTuple):
    """A job whose inputs are nodes, and the nodes whose buffers it writes."""

    job: Job
    writes: list[Node]
    # It is set if the job only copies that node's buffer, to begin an update of it.
    copies: Node | None = None


def schedule(wanted: Mapping[str, Node], step_of: Callable[[Node], Culprit | None]) -> Schedule:
    """What the wanted nodes do not need is left out. `step_of` is for a kernel's errors."""
    names: dict[Node, str] = {}
    for name, node in wanted.items():
        buffer = base_of(dense(node))
        names[unary("copy", node) if isinstance(buffer, Input) or buffer in names else buffer] = (
            name
        )
    fusion = Fusion(_needed(names, lambda node: node.operands), list(names))
    by_node: dict[Node, list[_Entry]] = {}

    def reads(node: Node) -> list[Node]:
        by_node[node] = list(_entries(node, fusion))
        inputs = [base_of(x) for entry in by_node[node] for x in entry.job.inputs.values()]
        return list(node.operands) if isinstance(node, FurtherOutput) else inputs

    nodes = _needed(names, reads)
    inputs = {node: node.name for node in nodes if isinstance(node, Input)}
    entries = [entry for node in nodes for entry in by_node[node]]
    calls, peak = _with_lifetimes(*_in_place(entries, names | inputs), step_of)
    outputs = {name: TensorType(node.shape, node.dtype) for name, node in wanted.items()}
    return Schedule(calls, frozenset(inputs.values()), outputs, peak)


def _needed(roots: Iterable[Node], needs: Callable[[Node], Iterable[Node]]) -> list[Node]:
    pending, found = list(roots), set()
    while pending:
        if (node := pending.pop()) not in found:
            found.add(node)
            pending += needs(node)
    return sorted(found, key=lambda node: node.serial)


def _entries(node: Node, fusion: Fusion) -> Iterator[_Entry]:
    """The jobs that fill the node's buffer."""

    def entry(expression: Expression, target: StridedView, is_summed: bool = False) -> _Entry:
        code = expression.bytecode(target, node.dtype, is_summed)
        reads = {n: node if isinstance(x, Overwritten) else x for n, x in expression.reads.items()}
        outputs = {"out": TensorType(node.shape, node.dtype)}
        return _Entry(Job(elementwise.__name__, code, reads, outputs, 0, code.work), [node])

    if isinstance(node, Launched):
        if node.size or any(each.size for each in node.others):
            inputs = dict(zip(node.job.inputs, node.operands, strict=True))
            yield _Entry(node.job._replace(inputs=inputs), [node, *node.others])
    elif not node.size:
        return
    elif isinstance(node, Pointwise):
        yield entry(fusion.expressions[node], full_view(node.shape))
    elif isinstance(node, PartialSums):
        (x,) = node.operands
        yield entry(fusion.operand(x, machine_for(x.dtype), x.size), full_view(x.shape), True)
    elif isinstance(node, Assigned):
        for place, (x, target) in enumerate(zip(node.operands, node.views, strict=True)):
            if size := math.prod(target.shape):
                found = entry(expression := fusion.operand(x, fusion.machine_of(x), size), target)
                is_copy = len(expression.lines) == 1 and is_dense(x) and x.shape == node.shape
                is_start = is_copy and place == 0 and target == full_view(node.shape)
                yield found._replace(copies=base_of(x)) if is_start else found


def _in_place(
    entries: list[_Entry], given: Mapping[Node, str]
) -> tuple[list[_Entry], dict[Node, Node], dict[Node, str]]:
    """Lets an update take over the buffer of the tensor that it updates, if nothing else needs it.

    Gives the entries that are left, the buffer of each node that took one over, and the names of
    the buffers that the caller gives.
    """
    last_read = {base_of(x): entry for entry in entries for x in entry.job.inputs.values()}
    kept, buffers = [], dict[Node, Node]()
    for entry in entries:
        if (source := entry.copies) and source not in given and last_read[source] is entry:
            buffers[entry.writes[0]] = buffers.get(source, source)
        else:
            kept.append(entry)
    return kept, buffers, {buffers.get(node, node): name for node, name in given.items()}


def _with_lifetimes(
    entries: list[_Entry],
    buffers: Mapping[Node, Node],
    given: Mapping[Node, str],
    step_of: Callable[[Node], Culprit | None],
) -> tuple[tuple[KernelCall, ...], int]:
    def buffer_of(node: Node) -> Node:
        return buffers.get(base := base_of(node), base)

    used = [
        [*job.inputs.items(), *zip(job.outputs, writes, strict=True)] for job, writes, _ in entries
    ]
    last_use = {buffer_of(node): at for at, tensors in enumerate(used) for _, node in tensors}
    names = {buffer: str(number) for number, buffer in enumerate(last_use)} | dict(given)
    calls, live, ended, held, peak = list[KernelCall](), set[Node](), list[Node](), 0, 0
    shared, specs = SharedBytecode(), dict[object, object]()
    for at, ((job, writes, _), tensors) in enumerate(zip(entries, used, strict=True)):
        own, allocates = (
            [x for x in dict.fromkeys(buffer_of(node) for _, node in tensors) if x not in given],
            [],
        )
        for buffer in (each for each in own if each not in live):
            held += buffer.nbytes + GRANULE
            # Allocating takes a third as long as a launch, so a freed buffer is reused.
            alike = (x for x in ended if (x.size, x.dtype) == (buffer.size, buffer.dtype))
            if spare := next(alike, None):
                ended.remove(spare)
                names[buffer] = names[spare]
                calls[-1] = calls[-1]._replace(frees=tuple(names[each] for each in ended))
            else:
                allocates.append((names[buffer], buffer.shape, buffer.dtype))
        peak = max(peak, held + job.scratch_bytes)
        ended = [buffer for buffer in own if last_use[buffer] == at]
        held -= sum(buffer.nbytes + GRANULE for buffer in ended)
        live.update(own)
        live.difference_update(ended)
        spec, offsets, slots, step = job.spec, dict[str, int](), tuple[int, ...](), None
        if isinstance(spec, Bytecode):
            spec, offsets, slots = shared.like(spec)
        elif isinstance(spec, Generated):
            slots = tuple(slot for slot, _ in spec.literals)
        elif not isinstance(spec, Loop):
            # The turns of an unrolled loop share one object, which keeps the plan small.
            spec, step = specs.setdefault((job.family, spec), spec), step_of(writes[0])
        named = tuple(
            (key, names[buffer_of(node)], (node.size - offset,), node.dtype, offset)
            if (offset := offsets.get(key))
            else (key, names[buffer_of(node)], node.shape, node.dtype, _start(node))
            for key, node in tensors
        )
        frees = tuple(names[each] for each in ended)
        calls.append(
            KernelCall(job.family, spec, named, tuple(allocates), frees, job.work, slots, step)
        )
    return tuple(calls), peak


def _start(node: Node) -> int:
    return node.view.start if isinstance(node, View) and node.size else 0
