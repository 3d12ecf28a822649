"""Waits for the verdicts, and downloads them."""

import cupy
import numpy as np

from gradserve_kernels.index.verdict import Checks, raise_first
from gradserve_kernels.runtime.cuda.moving.cuda import move
from gradserve_kernels.runtime.cuda.recording import Recorder
from gradserve_kernels.runtime.cuda.runtime import synchronize
from gradserve_kernels.runtime.job import Array


def run(checks: Checks, faults: Array) -> None:
    raise_first(checks, faults.get().tolist())


def record(recorder: Recorder, checks: Checks, faults: Array) -> None:
    """The graph itself downloads them, which spares a second wait."""
    # CuPy's pool of pinned memory would query events, which a capture does not allow.
    pinned = cupy.cuda.PinnedMemoryPointer(cupy.cuda.PinnedMemory(faults.nbytes), 0)
    on_host = np.frombuffer(pinned, faults.dtype, faults.size)
    recorder.capture(0)
    move(pinned.ptr, faults.data.ptr, faults.nbytes)

    def look() -> None:
        synchronize()
        raise_first(checks, on_host.tolist())

    recorder.add_last_call(look)
