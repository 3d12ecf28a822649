"""Runs tiny jobs in pinned host memory, since queuing a copy takes longer than such a job."""

from collections.abc import Mapping
from functools import lru_cache
from time import perf_counter

import cupy
import numpy as np

from gradserve_core.dtypes import DType, Shape
from gradserve_kernels.runtime.cuda.runtime import synchronize
from gradserve_kernels.runtime.job import Array, Job

SLOTS, SLOT_BYTES = 4, 4096
# A replay packs its small tensors into this much of the same memory.
STAGED_BYTES = 512 * 1024


class Staging:
    """Holds one stream's pinned memory, in slots that both the host and the GPU can address.

    Each tensor of a job takes one slot.
    """

    def __init__(self, index: int) -> None:
        pinned = cupy.cuda.PinnedMemory(STAGED_BYTES)
        self.on_host = cupy.cuda.PinnedMemoryPointer(pinned, 0)
        self._on_gpu = cupy.cuda.UnownedMemory(pinned.ptr, pinned.size, pinned, index)
        # They mark the start of a larger job on this stream, and the end of each of its phases.
        self.events = [cupy.cuda.Event() for _ in range(4)]
        self._views = lru_cache(256)(self._new_views)

    @staticmethod
    def holds(job: Job, outputs: Mapping[str, Array]) -> bool:
        tensors = [*job.inputs.values(), *outputs.values()]
        return len(tensors) <= SLOTS and all(
            type(tensor) is np.ndarray and tensor.nbytes <= SLOT_BYTES for tensor in tensors
        )

    def run(self, job: Job, outputs: Mapping[str, Array]) -> dict[str, float]:
        start, inputs, results, staged = perf_counter(), {}, {}, []
        for slot, (name, array) in enumerate(job.inputs.items()):
            on_host, inputs[name] = self._views(slot, array.shape, array.dtype)
            on_host[...] = array
        for slot, (name, array) in enumerate(outputs.items(), len(inputs)):
            on_host, results[name] = self._views(slot, array.shape, array.dtype)
            staged.append((array, on_host))
        uploaded = perf_counter()
        try:
            job.run("cuda", inputs, results)
        finally:
            synchronize()
        computed = perf_counter()
        for array, on_host in staged:
            array[...] = on_host
        download = perf_counter() - computed
        return {"upload": uploaded - start, "compute": computed - uploaded, "download": download}

    def _new_views(self, slot: int, shape: Shape, dtype: DType) -> tuple[Array, Array]:
        offset = slot * SLOT_BYTES
        pointer = cupy.cuda.MemoryPointer(self._on_gpu, offset)
        return np.ndarray(shape, dtype, self.on_host, offset), cupy.ndarray(shape, dtype, pointer)
