"""A prepared program is compiled once, with kernels of its own, and then called many times."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from gradserve_compiler import running
from gradserve_compiler.plans import Plan, Request
from gradserve_core.dtypes import Tensor
from gradserve_kernels.runtime.device import Device
from gradserve_kernels.runtime.job import Job


class Target(NamedTuple):
    backend: str


def target_of(device: Device) -> Target:
    return Target(device.backend)


class Prepared(NamedTuple):
    """`kernels` describes each launch of a call, and `cuts` says why there are not fewer."""

    plan: Plan
    literals: Sequence[Any]
    kernels: Sequence[str]
    cuts: Sequence[str]

    @property
    def size(self) -> int:
        """Its memory, in the units of `Schedule.size`."""
        return self.plan.schedule.size

    def job(self, tensors: Mapping[str, Tensor]) -> Job:
        return running.job(self.plan.schedule, self.literals, tensors, self.plan.heaviest_step)


def prepare(request: Request, steps: object, target: Target) -> Prepared:
    """This may take seconds and much memory, so a server calls it in a process of its own."""
    literals = request.literals_of(steps)
    plan = request.plan(steps, literals)
    return Prepared(plan, literals.numbers, [call.family for call in plan.schedule.calls], [])
