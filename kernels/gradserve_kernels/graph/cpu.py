"""Runs a graph on the CPU."""

import numpy as np

from gradserve_kernels.graph.schedule import Schedule
from gradserve_kernels.job import Array


def run(schedule: Schedule, **tensors: Array) -> None:
    schedule.execute("cpu", np.empty, tensors)
