"""The GPU through CuPy: opening it, compiling for it and launching on it."""

from functools import cache
from typing import Any

import cupy
import numpy as np

from gradserve_kernels.cuda.launch import OPTIONS, VECTOR_BYTES, Kernel, Launch, Limits, source_text
from gradserve_kernels.devices import DeviceUnavailableError
from gradserve_kernels.job import Array, Job

OLDEST_ARCHITECTURE = 75


class Gpu:
    def __init__(self, index: int) -> None:
        self.index = index
        self.name = f"cuda:{index}"
        self.description: str = cupy.cuda.runtime.getDeviceProperties(index)["name"].decode()

    def run(self, job: Job) -> dict[str, Array]:
        with cupy.cuda.Device(self.index):
            return job.run("cuda", _place, cupy.empty)

    def to_host(self, array: Array) -> Array:
        return array.get()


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
        placed.set(np.require(array, requirements="C"))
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
    function = _compiled(launch.kernel, cupy.cuda.runtime.getDevice())
    function(launch.grid, launch.block, arguments, shared_mem=launch.shared_bytes)


@cache
def _compiled(kernel: Kernel, index: int) -> Any:
    code = source_text(kernel.source)
    module = cupy.RawModule(code=code, options=OPTIONS, name_expressions=[kernel.name])
    function = module.get_function(kernel.name)
    spare = _limits(index).shared_bytes - function.shared_size_bytes
    function.max_dynamic_shared_size_bytes = spare
    return function
