"""Runs a schedule: a list of kernel calls, in which each buffer lives only as long as it must."""

import math
import os
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, NamedTuple

from gradserve_core.dtypes import DType, Shape, Tensor, TensorType
from gradserve_core.errors import InvalidArgumentError
from gradserve_kernels.runtime.job import (
    GRANULE,
    QUEUING,
    REPLAY_SCRATCH,
    Array,
    Culprit,
    Job,
    implementation,
)

# A spec with its launch plan takes as much memory as this many calls that share one.
CALLS_PER_SPEC = 4


class Backend(NamedTuple):
    empty: Callable[[Shape, DType], Array]
    # copy(target, source), for arrays of one type.
    copy: Callable[[Array, Array], None]
    # It is told each call's work beforehand, and may pause or stop the job.
    pace: Callable[[int], None]
    launch: Callable[["KernelCall", dict[str, Any]], None]


class KernelCall(NamedTuple):
    """A job whose tensors lie in named buffers.

    Each tensor has a parameter, a buffer's name, a shape, a dtype and its first element's place.
    These are plain tuples, which Python's garbage collector does not have to walk.
    """

    family: str
    spec: Any
    tensors: tuple[tuple[str, str, Shape, DType, int], ...]
    allocates: tuple[tuple[str, Shape, DType], ...]
    frees: tuple[str, ...]
    work: int
    # The places of its literals among the request's.
    slots: tuple[int, ...]
    # The step to name if the kernel finds a fault in the data.
    step: Culprit | None

    def run(self, backend: str, arguments: Mapping[str, Any]) -> None:
        try:
            implementation(self.family, backend).run(self.spec, **arguments)
        except InvalidArgumentError as error:
            if self.step is None:
                raise
            raise self.step.blamed_for(error) from error


@dataclass(frozen=True, eq=False)
class Schedule:
    calls: tuple[KernelCall, ...]
    # The inputs that it reads.
    inputs: frozenset[str]
    outputs: Mapping[str, TensorType]
    # The most that is allocated at once, beside the inputs and the outputs.
    peak_bytes: int
    # It is random, since a schedule may be made in another process.
    serial: int = field(default_factory=lambda: int.from_bytes(os.urandom(7)))

    @cached_property
    def work(self) -> int:
        return sum(call.work for call in self.calls)

    @cached_property
    def size(self) -> int:
        """Its memory, in units of one call with a spec of its own. Loops' bodies are included."""
        specs = len({id(call.spec) for call in self.calls})
        return (
            specs + len(self.calls) // CALLS_PER_SPEC + sum(loop.body.size for loop in self._loops)
        )

    @cached_property
    def kernel_runs(self) -> int:
        return len(self.calls) + sum(
            len(loop.turns) * (1 + loop.body.kernel_runs) for loop in self._loops
        )

    @cached_property
    def only_queues(self) -> bool:
        """This is true if a caller's CUDA graph can hold all of it."""
        calls = [call for call in self.calls if type(call.spec) is not Loop]
        is_queued = all(call.family in QUEUING for call in calls)
        return is_queued and all(loop.body.only_queues for loop in self._loops)

    @cached_property
    def cpu_workspace(self) -> int:
        sizes = [
            implementation(call.family, "cpu").workspace(
                call.spec,
                **{key: TensorType(shape, dtype) for key, _, shape, dtype, _ in call.tensors},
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
        for call in self.calls:
            _, spec, tensors, allocates, frees, work, slots, _ = call
            is_loop = type(spec) is Loop
            backend.pace(0 if is_loop else work)
            for name, shape, dtype in allocates:
                buffers[name] = backend.empty(shape, dtype)
            arguments = {}
            for parameter, name, shape, _, start in tensors:
                if (array := buffers[name]).shape != shape:
                    if (size := math.prod(shape)) != array.size:
                        array = array.ravel()[start : start + size]
                    array = array.reshape(shape)
                arguments[parameter] = array
            if slots:
                arguments["literals"] = [literals[slot] for slot in slots]
            if is_loop:
                spec.execute(backend, literals, arguments)
            else:
                backend.launch(call, arguments)
            # Nothing may hold a buffer that is freed, or the next one would not get its memory.
            arguments = array = {}
            for name in frees:
                del buffers[name]


class Loop(NamedTuple):
    """Runs `body` for each turn. The loop's tensors have the names of the body's buffers.

    The body gets one row of each of `rows`. `carries` maps an output to the input that takes it in
    the next turn, and the last such output is the loop's. Other outputs are stacked.
    """

    body: Schedule
    turns: range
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
        row_work = sum(each.nbytes for each in own.values()) // 2
        for turn in self.turns:
            backend.pace(row_work)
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
    recordings: dict[object, Any] | None = None,
) -> Job:
    inputs = {name: tensor for name, tensor in tensors.items() if name in schedule.inputs}
    scratch = schedule.peak_bytes
    if recordings is not None:
        scratch = REPLAY_SCRATCH * (scratch + 8 * GRANULE)
    costs = (scratch, schedule.work, schedule.kernel_runs, heaviest_step, recordings)
    return Job(__name__, Bound(schedule, literals), inputs, schedule.outputs, *costs)
