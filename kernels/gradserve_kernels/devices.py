"""Where jobs run: the CPU or one GPU."""

import re
import sys
from collections.abc import Mapping
from functools import cache
from time import perf_counter
from typing import Protocol

import numpy as np

from gradserve_core.dtypes import DType, Shape
from gradserve_core.errors import InvalidArgumentError, quote
from gradserve_kernels.job import Array, Job


class DeviceUnavailableError(Exception):
    """The device that was asked for cannot be used."""


class Device(Protocol):
    name: str
    backend: str
    description: str
    # How many threads calling `run_from_host` keep it busy.
    workers: int

    def run(self, job: Job, into: Mapping[str, Array]) -> dict[str, Array]:
        """The job's outputs, on this device. Inputs that are elsewhere are copied to it."""

    def run_from_host(self, job: Job, outputs: Mapping[str, Array]) -> dict[str, float]:
        """Fills `outputs`, and returns seconds by phase. Tensors are on the host or resident."""

    def resident(self, shape: Shape, dtype: DType) -> Array:
        """An array on this device that is meant to last."""

    def copy(self, source: Array, target: Array) -> float:
        """Between the host and resident arrays. Returns the seconds that it took."""

    def host_memory(self, size: int) -> Array:
        """Bytes of the kind that this device reads and writes fastest."""

    def free_memory(self) -> int | None:
        """None if it has no memory but the host's."""

    def limit_memory(self, size: int) -> None: ...

    def held_memory(self) -> int:
        """The bytes of its own memory that jobs have, or that are cached for the next ones."""

    def trim_memory(self) -> None:
        """Gives up what is cached."""

    def check(self) -> None:
        """Raises DeviceLostError if it can no longer be trusted."""


class Cpu:
    name = backend = "cpu"
    # One job already uses every core.
    workers = 1

    def __init__(self, why: str = "") -> None:
        self.description = why

    def run(self, job: Job, into: Mapping[str, Array]) -> dict[str, Array]:
        inputs = {name: np.require(array, None, ["C", "A"]) for name, array in job.inputs.items()}
        outputs = job.allocate(np.empty, into)
        with np.errstate(all="ignore"):
            job.run("cpu", inputs, {name: np.asarray(array) for name, array in outputs.items()})
        return outputs

    def run_from_host(self, job: Job, outputs: Mapping[str, Array]) -> dict[str, float]:
        start = perf_counter()
        self.run(job, outputs)
        return {"upload": 0, "compute": perf_counter() - start, "download": 0}

    def resident(self, shape: Shape, dtype: DType) -> Array:
        return np.empty(shape, dtype)

    def copy(self, source: Array, target: Array) -> float:
        start = perf_counter()
        # As bytes, which NumPy copies without the GIL, whatever the dtype.
        np.copyto(target.reshape(-1).view(np.uint8), source.reshape(-1).view(np.uint8))
        return perf_counter() - start

    def host_memory(self, size: int) -> Array:
        return np.empty(size, np.uint8)

    def free_memory(self) -> None:
        return None

    def limit_memory(self, size: int) -> None:
        """It caches nothing, so admission alone bounds it."""

    def held_memory(self) -> int:
        return 0

    def trim_memory(self) -> None:
        """It caches nothing."""

    def check(self) -> None:
        """A CPU that fails takes the process with it."""


def open_device(name: str) -> Device:
    """Takes "auto", "cpu", "cuda" or "cuda:N". Only "auto" ever falls back to the CPU."""
    if name == "cpu":
        return Cpu("it was asked for")
    if name == "auto":
        try:
            return open_device("cuda")
        except DeviceUnavailableError as error:
            return Cpu(str(error))
    if not (match := re.fullmatch(r"cuda(?::([0-9]{1,4}))?", name)):
        raise DeviceUnavailableError(f"{quote(name)} is not auto, cpu, cuda or cuda:N")
    try:
        from gradserve_kernels.cuda.gpu import open_gpu
    except ImportError as error:
        why = "is not installed" if error.name == "cupy" else f"does not load ({error})"
        hint = "the cuda12 or cuda13 extra provides it"
        raise DeviceUnavailableError(f"CuPy {why}; {hint}") from error
    return open_gpu(int(match[1] or 0))


def is_cupy(value: object) -> bool:
    cupy = sys.modules.get("cupy")
    return cupy is not None and isinstance(value, cupy.ndarray)


def device_of(arrays: Mapping[str, Array]) -> Device:
    """The GPU that holds any of the arrays, or else the CPU."""
    gpus = {name: array.device.id for name, array in arrays.items() if is_cupy(array)}
    if len(set(gpus.values())) > 1:
        places = " but ".join(f"{name} is on GPU {index}" for name, index in gpus.items())
        raise InvalidArgumentError(f"{places}; put them on one", "out_grad")
    return _gpu(gpus.popitem()[1]) if gpus else Cpu()


@cache
def _gpu(index: int) -> Device:
    from gradserve_kernels.cuda.gpu import Gpu

    return Gpu(index)
