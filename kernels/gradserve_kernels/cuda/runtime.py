"""The GPU through CuPy: opening it, compiling for it and launching on it."""

import threading
from collections.abc import Mapping
from functools import cache
from itertools import pairwise
from typing import Any

import cupy
import numpy as np

from gradserve_kernels.cuda.launch import OPTIONS, VECTOR_BYTES, Kernel, Launch, Limits, source_text
from gradserve_kernels.devices import DeviceUnavailableError
from gradserve_kernels.job import Array, Job

OLDEST_ARCHITECTURE = 75


class Gpu:
    # One each to upload, compute and download, and one to prepare meanwhile.
    workers = 4

    def __init__(self, index: int) -> None:
        self.index = index
        self.name = f"cuda:{index}"
        self.description: str = cupy.cuda.runtime.getDeviceProperties(index)["name"].decode()
        self._per_thread = threading.local()

    def run(self, job: Job, into: Mapping[str, Array]) -> dict[str, Array]:
        with cupy.cuda.Device(self.index):
            outputs = job.allocate(cupy.empty, into)
            job.run("cuda", {name: _place(array) for name, array in job.inputs.items()}, outputs)
        return outputs

    def run_from_host(self, job: Job, outputs: Mapping[str, Array]) -> dict[str, float]:
        with cupy.cuda.Device(self.index), self.thread_stream() as stream:
            marks = self._per_thread.marks
            try:
                marks[0].record()
                inputs = {name: _place(array) for name, array in job.inputs.items()}
                marks[1].record()
                results = job.allocate(cupy.empty, {})
                job.run("cuda", inputs, results)
                marks[2].record()
                for name, result in results.items():
                    if result.size:
                        result.data.copy_to_host_async(outputs[name].ctypes.data, result.nbytes)
                marks[3].record()
            finally:
                # After an error too: the caller will reuse memory that a copy may be reading.
                stream.synchronize()
            spans = zip(("upload", "compute", "download"), pairwise(marks), strict=True)
            return {phase: cupy.cuda.get_elapsed_time(*ends) / 1000 for phase, ends in spans}

    def thread_stream(self) -> Any:
        """Each thread has its own, so that their copies and kernels overlap."""
        if not hasattr(self._per_thread, "stream"):
            self._per_thread.stream = cupy.cuda.Stream(non_blocking=True)
            self._per_thread.marks = [cupy.cuda.Event() for _ in range(4)]
        return self._per_thread.stream

    def host_memory(self, size: int) -> Array:
        """Pinned, and not from CuPy's pool, which rounds up to a power of two and has no bound."""
        with cupy.cuda.Device(self.index):
            try:
                memory = cupy.cuda.PinnedMemory(size)
            except cupy.cuda.runtime.CUDARuntimeError as error:
                raise MemoryError(str(error)) from error
        return np.frombuffer(cupy.cuda.PinnedMemoryPointer(memory, 0), np.uint8, size)


def open_gpu(index: int) -> Gpu:
    """A GPU that has been seen to compile and load a kernel."""
    try:
        count = cupy.cuda.runtime.getDeviceCount()
    except RuntimeError as error:
        raise DeviceUnavailableError(f"CUDA finds no usable driver or GPU ({error})") from error
    if index >= count:
        raise DeviceUnavailableError(f"there is no GPU {index}; CUDA counts {count}, from 0")
    try:
        with cupy.cuda.Device(index) as device:
            if int(device.compute_capability) < OLDEST_ARCHITECTURE:
                found = f"sm_{device.compute_capability}"
                raise DeviceUnavailableError(f"GPU {index} is {found}; the least is sm_75")
            cupy.RawKernel('extern "C" __global__ void probe() {}', "probe").compile()
    except (RuntimeError, OSError, ImportError) as error:
        raise DeviceUnavailableError(f"GPU {index} cannot load a kernel ({error})") from error
    return Gpu(index)


def _place(array: Array) -> Array:
    if isinstance(array, np.ndarray):
        placed = cupy.empty(array.shape, array.dtype)
        if array.size:
            # Pageable memory is staged before this returns; pinned memory must outlive the copy.
            host = np.ascontiguousarray(array)
            placed.data.copy_from_host_async(host.ctypes.data, host.nbytes)
        return placed
    if array.flags.c_contiguous:
        return array
    # As integers, a copy needs neither the half-precision headers nor their compile time.
    bits = array.view(np.uint16) if array.itemsize == 2 else array
    return cupy.ascontiguousarray(bits).view(array.dtype)


def aligned(*arrays: Array) -> bool:
    return not any(array.data.ptr % VECTOR_BYTES for array in arrays)


def scratch(size: int) -> Array:
    """`size` bytes from the pool. The pool reuses them only on this stream, so in launch order."""
    return cupy.empty(size, np.uint8)


def clear(array: Array) -> Array:
    if array.size:
        array.data.memset_async(0, array.nbytes)
    return array


def copy(target: Array, source: Array) -> None:
    if target.size:
        target.data.copy_from_device_async(source.data, target.nbytes)


class Flag:
    """An int in host memory that a kernel can set. Leaving the block waits up to `mark`."""

    def __init__(self) -> None:
        memory = cupy.cuda.alloc_pinned_memory(4)
        self.address: int = memory.ptr
        self._value = np.frombuffer(memory, np.int32, 1)
        self._value[0] = 0
        self._marked = cupy.cuda.Event(disable_timing=True)

    def mark(self) -> None:
        self._marked.record()

    def __enter__(self) -> "Flag":
        return self

    def __exit__(self, *exception: object) -> None:
        self._marked.synchronize()

    @property
    def is_set(self) -> bool:
        return bool(self._value[0])


def limits() -> Limits:
    return _limits(cupy.cuda.runtime.getDevice())


@cache
def _limits(index: int) -> Limits:
    attributes = cupy.cuda.Device(index).attributes
    return Limits(
        multiprocessors=attributes["MultiProcessorCount"],
        block_threads=attributes["MaxThreadsPerBlock"],
        block_depth=attributes["MaxBlockDimZ"],
        shared_bytes=attributes["MaxSharedMemoryPerBlockOptin"],
    )


def start(launch: Launch, *arguments: object) -> None:
    """Queues a kernel on the current stream. Python integers arrive as int64, floats as double."""
    compiled(launch.kernel)(launch.grid, launch.block, arguments, shared_mem=launch.shared_bytes)


def compiled(kernel: Kernel) -> Any:
    return _compiled(kernel, cupy.cuda.runtime.getDevice())


@cache
def _compiled(kernel: Kernel, index: int) -> Any:
    code = source_text(kernel.source)
    module = cupy.RawModule(code=code, options=OPTIONS, name_expressions=[kernel.name])
    function = module.get_function(kernel.name)
    spare = _limits(index).shared_bytes - function.shared_size_bytes
    function.max_dynamic_shared_size_bytes = spare
    return function
