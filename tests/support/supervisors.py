"""Runs jobs under a stand-in for the server's supervisor."""

import itertools

import numpy as np

from gradserve_kernels.devices import open_device
from gradserve_kernels.runtime.supervision import supervisor


class StopError(Exception):
    pass


class Counting:
    """Stands in for the server's supervisor, and stops the job at one checkpoint."""

    is_small, may_compile = False, True

    def __init__(self, stop_at=0):
        self._stop_at, self._numbers = stop_at, itertools.count(1)

    def checkpoint(self):
        if next(self._numbers) >= self._stop_at > 0:
            raise StopError

    def extend_deadline(self, seconds):
        pass

    def run(self, device, job):
        """Returns how many checkpoints the job passed."""
        outputs = {name: np.empty(*tensor_type) for name, tensor_type in job.outputs.items()}
        token = supervisor.set(self)
        try:
            open_device(device).run_from_host(job, outputs)
        finally:
            supervisor.reset(token)
        return next(self._numbers) - 1
