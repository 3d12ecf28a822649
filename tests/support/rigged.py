"""The real server, in which a tagged request's number of rows can make its kernel misbehave.

Run as a script, it is that server.
"""

import gc
import os
import sys
import tempfile
import time
from contextlib import contextmanager
from pathlib import Path

import numpy as np

HANGS, COMPILES_SLOWLY, RUNS_OUT, FAULTS = 5001, 5002, 5003, 5004
# Every job with this many rows leaves a mark.
MARKS = 5005
CUBLAS_RUNS_OUT = 5006


@contextmanager
def rigged_server(*flags, env=None):
    """Yields the server and a folder. Kernels that hang make "held" in it and await "release"."""
    from servers import running_server

    command = (sys.executable, __file__)
    with (
        tempfile.TemporaryDirectory() as folder,
        running_server(*flags, command=command, env={"RIG": folder, **(env or {})}) as server,
    ):
        yield server, Path(folder)


def misbehave(rows, backend):
    from gradserve_core.errors import DeviceLostError
    from gradserve_kernels.runtime.compiling import compiling

    folder = Path(os.environ["RIG"])

    def hang():
        (folder / "held").touch()
        # Never brief, or the next one would hang on the event loop.
        time.sleep(0.02)
        while not (folder / "release").exists():
            time.sleep(0.01)

    if backend == "cuda":
        import cupy
    if rows == HANGS:
        hang()
    elif rows == COMPILES_SLOWLY:
        with compiling("a rare kernel"):
            hang()
    elif rows == MARKS:
        (folder / "ran").touch()
    elif rows == RUNS_OUT:
        cupy.cuda.Memory(2**45) if backend == "cuda" else np.empty(2**58)
    elif rows == CUBLAS_RUNS_OUT:
        raise cupy.cuda.cublas.CUBLASError(3) if backend == "cuda" else MemoryError
    elif rows == FAULTS and backend == "cuda":
        source = 'extern "C" __global__ void stray(int* nowhere) { *nowhere = 1; }'
        cupy.RawKernel(source, "stray")((1,), (1,), (0,))
    elif rows == FAULTS:
        raise DeviceLostError("a CPU has no such fault, so this stands in for one")


def install():
    from gradserve_kernels.runtime.job import Job

    def rigged_run(job, backend, inputs, outputs, run=Job.run):
        if "x" in inputs and inputs["x"].ndim:
            misbehave(len(inputs["x"]), backend)
        run(job, backend, inputs, outputs)

    Job.run = rigged_run


if __name__ == "__main__":
    from gradserve_service.cli import main

    install()
    # So that a buffer which only a cycle keeps is seen to stay lent.
    gc.disable()
    main()
