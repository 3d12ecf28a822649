"""Runs a schedule on a GPU. A freed buffer is reused only on this stream, so in launch order."""

from typing import Any

import cupy

from gradserve_compiler.running import Backend, Bound, KernelCall
from gradserve_kernels.runtime.cuda.launch import SLICE_WORK
from gradserve_kernels.runtime.cuda.moving.cuda import move
from gradserve_kernels.runtime.cuda.recording import Recorder, active_recorder
from gradserve_kernels.runtime.cuda.runtime import aligned, copy, pace
from gradserve_kernels.runtime.job import QUEUING, Array, implementation

_BACKEND = Backend(cupy.empty, copy, pace, lambda call, given: call.run("cuda", given))
# These have a `record` of their own.
_RECORDING = {"gradserve_kernels.linalg.matmul", "gradserve_kernels.index.verdict"}


def _recording_into(recorder: Recorder) -> Backend:
    def recorded_copy(target: Array, source: Array) -> None:
        recorder.capture(0)
        move(target.data.ptr, source.data.ptr, target.nbytes)

    def launch(call: KernelCall, arguments: dict[str, Any]) -> None:
        if call.family in QUEUING and call.work <= SLICE_WORK:
            recorder.capture(call.work)
            call.run("cuda", arguments)
        elif call.family in _RECORDING:
            implementation(call.family, "cuda").record(recorder, call.spec, **arguments)
        else:
            recorder.add_call(lambda **given: call.run("cuda", given), arguments, call.work)

    return Backend(cupy.empty, recorded_copy, lambda work: None, launch)


def run(bound: Bound, /, **tensors: Array) -> None:
    backend = _recording_into(recorder) if (recorder := active_recorder.get()) else _BACKEND
    # The forward kernels count on aligned buffers. Only a caller's own input may not be one.
    for name, array in tensors.items():
        if not aligned(array):
            tensors[name] = cupy.empty(array.shape, array.dtype)
            backend.copy(tensors[name], array)
    bound.schedule.execute(backend, bound.literals, tensors)
