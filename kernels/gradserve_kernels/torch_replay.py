"""Replays a job on PyTorch's CUDA tensors as a CUDA graph, with next to no Python.

A graph has addresses in it. In a training loop PyTorch's allocator gives the same ones at each
step, so a set of addresses is recorded when it comes a second time.
"""

import sys
from collections.abc import Mapping, Sequence
from typing import Any

from gradserve_core.dtypes import NAMES, TensorType
from gradserve_kernels import foreign
from gradserve_kernels.runtime.cuda.launch import SLICE_WORK
from gradserve_kernels.runtime.job import GRANULE, Job

MOST_RECORDINGS = 256


def replay_for(job: Job, caller: foreign.CallerStream) -> "TorchReplay | None":
    """Takes a job that queues nothing but kernels, and that the caller has just run."""
    is_empty = not all(each.size for each in (*job.inputs.values(), *job.outputs.values()))
    if caller.torch_device is None or is_empty or job.work > SLICE_WORK:
        return None
    # Buffers that are freed on the way are used again, so the total may be far more than needed.
    scratch_bytes = min(caller.allocated, 2 * job.scratch_bytes + 16 * GRANULE)
    return TorchReplay(job, caller.torch_device, scratch_bytes + -scratch_bytes % GRANULE)


class TorchReplay:
    def __init__(self, job: Job, device: Any, scratch_bytes: int) -> None:
        self._torch = torch = sys.modules["torch"]
        self._types = {name: TensorType(x.shape, x.dtype) for name, x in job.inputs.items()}
        self._job, self._device, self._index = job._replace(inputs={}), device, device.index
        self._outputs = [(x.shape, getattr(torch, NAMES[x.dtype])) for x in job.outputs.values()]
        self._scratch_bytes = scratch_bytes
        # A set of addresses has None if it has come once, and no graph if recording it failed.
        self._graphs: dict[tuple[int, ...], Sequence[Any] | None] = {}

    def __call__(self, given: Mapping[str, Any]) -> dict[str, Any] | None:
        """Returns the outputs, or None if the job must run in the ordinary way this time.

        The inputs must have the job's shapes and dtypes.
        """
        torch, device, index, tensors = self._torch, self._device, self._index, []
        for name in self._types:
            x = given[name]
            is_usual = isinstance(x, torch.Tensor) and x.is_cuda and x.get_device() == index
            if not is_usual or x.is_conj() or x.is_neg():
                return None
            tensors.append(x.contiguous())
        # These private functions take a twentieth of the time of the public ones.
        if torch._C._cuda_getDevice() != index or torch._C._cuda_isCurrentStreamCapturing():
            return None
        outputs = [torch.empty(shape, dtype=dtype, device=device) for shape, dtype in self._outputs]
        tensors += outputs
        if self._scratch_bytes:
            tensors.append(torch.empty(self._scratch_bytes, dtype=torch.uint8, device=device))
        addresses = tuple([x.data_ptr() for x in tensors])
        if not (graphs := self._graphs.get(addresses) or self._graphs_if_repeated(addresses)):
            return None
        stream = foreign.stream_at(torch._C._cuda_getCurrentRawStream(index), index)
        for launch in graphs:
            launch(stream)
        return dict(zip(self._job.outputs, outputs, strict=True))

    def _graphs_if_repeated(self, addresses: tuple[int, ...]) -> Sequence[Any] | None:
        if addresses not in self._graphs:
            for old in list(self._graphs)[: 1 - MOST_RECORDINGS]:
                self._graphs.pop(old, None)
            self._graphs[addresses] = None
        elif self._graphs.get(addresses) is None:
            self._graphs[addresses] = self._recorded(addresses)
        return self._graphs.get(addresses)

    def _recorded(self, addresses: Sequence[int]) -> Sequence[Any]:
        import cupy

        from gradserve_kernels.runtime.cuda.moving.plan import KERNEL
        from gradserve_kernels.runtime.cuda.recording import array_at, recording
        from gradserve_kernels.runtime.cuda.runtime import compiled

        # A schedule copies with this kernel, and nothing may be compiled while a graph is recorded.
        compiled(KERNEL)
        rest = iter(addresses)
        inputs, outputs = (
            {name: array_at(next(rest), *each) for name, each in group.items()}
            for group in (self._types, self._job.outputs)
        )
        try:
            # PyTorch's default stream cannot be captured. A graph can be launched on any stream.
            with (
                cupy.cuda.Stream(non_blocking=True),
                recording(next(rest, 0), self._scratch_bytes) as recorder,
            ):
                recorder.capture(0)
                self._job.run("cuda", inputs, outputs)
        except cupy.cuda.memory.OutOfMemoryError:
            return ()
        return [segment.start for segment in recorder.segments]
