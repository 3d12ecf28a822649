"""Turns nodes into a list of kernel runs, in which each buffer lives only as long as it must."""

import itertools
import math
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import NamedTuple

from gradserve_core.dtypes import DType, Shape, TensorType
from gradserve_kernels import elementwise as pointwise
from gradserve_kernels.elementwise import StridedView, machine_for
from gradserve_kernels.graph.fusion import Expression, Fusion
from gradserve_kernels.graph.nodes import (
    Assigned,
    Call,
    Input,
    Node,
    PartialSums,
    Pointwise,
    base_of,
    dense,
    whole,
)
from gradserve_kernels.runtime.job import GRANULE, Array, Job, implementation


class Run(NamedTuple):
    """A job whose tensors are buffers' names, each with the outline that the job sees it in."""

    family: str
    spec: object
    tensors: tuple[tuple[str, str, TensorType], ...]
    frees: tuple[str, ...]
    work: int


@dataclass(frozen=True, eq=False)
class Schedule:
    runs: tuple[Run, ...]
    outputs: Mapping[str, TensorType]
    # The most that is allocated at once, beside the inputs and the outputs.
    peak_bytes: int
    serial: int = field(default_factory=itertools.count().__next__)

    @cached_property
    def work(self) -> int:
        return sum(run.work for run in self.runs)

    @cached_property
    def cpu_workspace(self) -> int:
        sizes = (
            implementation(run.family, "cpu").workspace(
                run.spec, **{parameter: outline for parameter, _, outline in run.tensors}
            )
            for run in self.runs
        )
        return max(sizes, default=0)

    def __hash__(self) -> int:
        # Unlike an id, it never passes to a later plan.
        return self.serial

    def execute(
        self,
        backend: str,
        empty: Callable[[Shape, DType], Array],
        pace: Callable[[int], None],
        buffers: dict[str, Array],
    ) -> None:
        """`buffers` has the inputs and the outputs. `pace` is told each run's work beforehand."""
        for family, spec, tensors, frees, work in self.runs:
            pace(work)
            arguments = {}
            for parameter, name, (shape, dtype) in tensors:
                if name not in buffers:
                    buffers[name] = empty(shape, dtype)
                is_as_seen = buffers[name].shape == shape
                arguments[parameter] = buffers[name] if is_as_seen else buffers[name].reshape(shape)
            implementation(family, backend).run(spec, **arguments)
            for name in frees:
                del buffers[name]


def schedule(wanted: Mapping[str, Node]) -> Schedule:
    """What the wanted nodes do not need is left out."""
    names: dict[Node, str] = {}
    for name, node in wanted.items():
        buffer = base_of(dense(node))
        if isinstance(buffer, Input) or buffer in names:
            buffer = Pointwise(node.shape, node.dtype, [node], "copy")
        names[buffer] = name
    fusion = Fusion(_needed(names, lambda node: node.operands), list(names))
    jobs: dict[Node, list[Job]] = {}

    def reads(node: Node) -> list[Node]:
        jobs[node] = list(_jobs(node, fusion)) if node.size else []
        return [base_of(each) for job in jobs[node] for each in job.inputs.values()]

    nodes = _needed(names, reads)
    names |= {node: node.name for node in nodes if isinstance(node, Input)}
    runs, peak = _with_lifetimes([(node, job) for node in nodes for job in jobs[node]], names)
    return Schedule(runs, {name: TensorType(n.shape, n.dtype) for name, n in wanted.items()}, peak)


def _needed(roots: Iterable[Node], needs: Callable[[Node], Iterable[Node]]) -> list[Node]:
    pending, found = list(roots), set()
    while pending:
        if (node := pending.pop()) not in found:
            found.add(node)
            pending += needs(node)
    return sorted(found, key=lambda node: node.serial)


def _jobs(node: Node, fusion: Fusion) -> Iterator[Job]:
    """Those that fill the node's buffer."""

    def job(expression: Expression, target: StridedView, is_summed: bool = False) -> Job:
        program, out = (
            expression.program(target, node.dtype, is_summed),
            TensorType(node.shape, node.dtype),
        )
        return Job(pointwise.__name__, program, expression.reads, {"out": out}, 0, program.work)

    def of(operand: Node, target: StridedView) -> Expression:
        return fusion.operand(operand, machine_for(operand.dtype), math.prod(target.shape))

    if isinstance(node, Pointwise):
        yield job(fusion.expressions[node], whole(node.shape))
    elif isinstance(node, PartialSums):
        summed = whole(node.operands[0].shape)
        yield job(of(node.operands[0], summed), summed, is_summed=True)
    elif isinstance(node, Assigned):
        for operand, target in zip(node.operands, node.windows, strict=True):
            if 0 not in target.shape:
                yield job(of(operand, target), target)
    elif isinstance(node, Call):
        yield node.job._replace(inputs=dict(zip(node.job.inputs, node.operands, strict=True)))


def _with_lifetimes(
    jobs: list[tuple[Node, Job]], given: Mapping[Node, str]
) -> tuple[tuple[Run, ...], int]:
    used = [
        [*((key, base_of(n), TensorType(n.shape, n.dtype)) for key, n in job.inputs.items())]
        + [(key, node, outline) for key, outline in job.outputs.items()]
        for node, job in jobs
    ]
    last_use = {buffer: at for at, tensors in enumerate(used) for _, buffer, _ in tensors}
    names = {buffer: str(number) for number, buffer in enumerate(last_use)} | dict(given)
    runs, live, held, peak = [], set[Node](), 0, 0
    for at, ((_, job), tensors) in enumerate(zip(jobs, used, strict=True)):
        own = {buffer for _, buffer, _ in tensors if buffer not in given}
        held += sum(buffer.nbytes + GRANULE for buffer in own - live)
        peak, live = max(peak, held + job.scratch_bytes), live | own
        ended = [buffer for buffer in own if last_use[buffer] == at]
        held -= sum(buffer.nbytes + GRANULE for buffer in ended)
        live.difference_update(ended)
        named = tuple((key, names[buffer], outline) for key, buffer, outline in tensors)
        frees = tuple(names[each] for each in ended)
        runs.append(Run(job.family, job.spec, named, frees, job.work))
    return tuple(runs), peak
