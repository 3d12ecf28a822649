"""Runs a graph on the CPU."""

import numpy as np

from gradserve_kernels.graph.schedule import Schedule
from gradserve_kernels.runtime.job import Array
from gradserve_kernels.runtime.supervision import checkpoint


def run(schedule: Schedule, **tensors: Array) -> None:
    schedule.execute("cpu", np.empty, lambda work: checkpoint(), tensors)


def workspace(schedule: Schedule, **tensors: Array) -> int:
    return schedule.cpu_workspace
