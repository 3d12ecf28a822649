"""Runs a schedule: a list of kernel calls, in which each buffer lives only as long as it must."""

import itertools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, NamedTuple

from gradserve_core.dtypes import DType, Shape, Tensor, TensorType
from gradserve_kernels.runtime.job import GRANULE, Array, Culprit, Job, implementation


class Backend(NamedTuple):
    name: str
    empty: Callable[[Shape, DType], Array]
    # copy(target, source), for arrays of one type.
    copy: Callable[[Array, Array], None]
    # It is told each call's work beforehand, and may pause or stop the job.
    pace: Callable[[int], None]


class KernelCall(NamedTuple):
    """A job whose tensors are buffers: each has a parameter, a buffer's name and a type."""

    family: str
    spec: Any
    tensors: tuple[tuple[str, str, TensorType], ...]
    frees: tuple[str, ...]
    work: int
    takes_literals: bool


@dataclass(frozen=True, eq=False)
class Schedule:
    calls: tuple[KernelCall, ...]
    # The inputs that it reads.
    inputs: frozenset[str]
    outputs: Mapping[str, TensorType]
    # The most that is allocated at once, beside the inputs and the outputs.
    peak_bytes: int
    serial: int = field(default_factory=itertools.count().__next__)

    @cached_property
    def work(self) -> int:
        return sum(call.work for call in self.calls)

    @cached_property
    def size(self) -> int:
        """How many calls it lists, those in the bodies of loops included."""
        return len(self.calls) + sum(loop.body.size for loop in self._loops)

    @cached_property
    def kernel_runs(self) -> int:
        return len(self.calls) + sum(loop.turns * loop.body.kernel_runs for loop in self._loops)

    @cached_property
    def cpu_workspace(self) -> int:
        sizes = [
            implementation(call.family, "cpu").workspace(
                call.spec, **{parameter: seen_as for parameter, _, seen_as in call.tensors}
            )
            for call in self.calls
            if type(call.spec) is not Loop
        ]
        return max([*sizes, *(loop.body.cpu_workspace for loop in self._loops)], default=0)

    @property
    def _loops(self) -> list["Loop"]:
        return [call.spec for call in self.calls if type(call.spec) is Loop]

    def execute(
        self, backend: Backend, literals: Sequence[float], buffers: dict[str, Array]
    ) -> None:
        """`buffers` has the inputs and the outputs."""
        for family, spec, tensors, frees, work, takes_literals in self.calls:
            is_loop = type(spec) is Loop
            backend.pace(0 if is_loop else work)
            arguments = {}
            for parameter, name, (shape, dtype) in tensors:
                if name not in buffers:
                    buffers[name] = backend.empty(shape, dtype)
                is_as_seen = buffers[name].shape == shape
                arguments[parameter] = buffers[name] if is_as_seen else buffers[name].reshape(shape)
            if is_loop:
                spec.execute(backend, literals, arguments)
            elif takes_literals:
                implementation(family, backend.name).run(spec, literals=literals, **arguments)
            else:
                implementation(family, backend.name).run(spec, **arguments)
            for name in frees:
                del buffers[name]


class Loop(NamedTuple):
    """Runs `body` for each turn. The loop's tensors have the names of the body's buffers.

    The body gets one row of each of `rows`. `carries` maps an output to the input that takes it in
    the next turn, and the last such output is the loop's. Other outputs are stacked.
    """

    body: Schedule
    turns: int
    rows: Mapping[str, TensorType]
    carries: Mapping[str, str]

    @property
    def scratch(self) -> int:
        outputs = self.body.outputs
        own = [*self.rows.values(), *outputs.values(), *(outputs[name] for name in self.carries)]
        return self.body.peak_bytes + sum(each.nbytes + GRANULE for each in own)

    def execute(
        self, backend: Backend, literals: Sequence[float], tensors: dict[str, Array]
    ) -> None:
        # Rows pass through buffers of their own, since kernels count on aligned addresses.
        own = {
            name: backend.empty(*each) for name, each in {**self.rows, **self.body.outputs}.items()
        }
        for output, carried in self.carries.items():
            own[carried] = backend.empty(*self.body.outputs[output])
            backend.copy(own[carried], tensors[carried])
        for turn in range(self.turns):
            for name in self.rows:
                backend.copy(own[name], tensors[name][turn, ...])
            self.body.execute(backend, literals, tensors | own)
            for name in self.body.outputs:
                if carried := self.carries.get(name, ""):
                    own[name], own[carried] = own[carried], own[name]
                else:
                    backend.copy(tensors[name][turn, ...], own[name])
        for output, carried in self.carries.items():
            backend.copy(tensors[output], own[carried])


class Bound(NamedTuple):
    """A job's spec: a schedule with the literals of one request."""

    schedule: Schedule
    literals: Sequence[float]

    def __hash__(self) -> int:
        # Literals do not change a job's time. Unlike an id, a serial never passes to a later plan.
        return self.schedule.serial


def job(
    schedule: Schedule,
    literals: Sequence[float],
    tensors: Mapping[str, Tensor],
    heaviest_step: Culprit | None = None,
) -> Job:
    inputs = {name: tensor for name, tensor in tensors.items() if name in schedule.inputs}
    costs = (schedule.peak_bytes, schedule.work, schedule.kernel_runs, heaviest_step)
    return Job(__name__, Bound(schedule, literals), inputs, schedule.outputs, *costs)
