"""Runs a schedule on the CPU."""

import numpy as np

from gradserve_compiler.running import Backend, Bound
from gradserve_kernels.runtime.job import Array
from gradserve_kernels.runtime.scratch import empty
from gradserve_kernels.runtime.supervision import checkpoint

_BACKEND = Backend(
    empty, np.copyto, lambda work: checkpoint(), lambda call, given: call.run("cpu", given)
)


def run(bound: Bound, /, **tensors: Array) -> None:
    bound.schedule.execute(_BACKEND, bound.literals, tensors)


def workspace(bound: Bound, /, **tensors: Array) -> int:
    return bound.schedule.cpu_workspace
