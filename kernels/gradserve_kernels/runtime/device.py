"""Defines the interface through which jobs run on the CPU or on a GPU."""

import sys
from collections.abc import Mapping, Sequence
from typing import Protocol

from gradserve_core.dtypes import DType, Shape
from gradserve_kernels.runtime.job import Array, Job


class DeviceUnavailableError(Exception):
    """The device that was asked for cannot be used."""


class Device(Protocol):
    name: str
    backend: str
    description: str
    # It takes this many threads calling `run_from_host` to keep the device busy.
    workers: int

    def run(self, job: Job, into: Mapping[str, Array]) -> dict[str, Array]:
        """Runs the job and returns its outputs on this device, copying inputs here if needed."""

    def run_from_host(self, job: Job, outputs: Mapping[str, Array]) -> dict[str, float]:
        """Fills `outputs`, and returns seconds by phase. Tensors are on the host or resident."""

    def peak_memory(self, job: Job, uploads: Sequence[Array], keep: bool) -> int:
        """Returns the bytes to claim for a job. `uploads` are the inputs that are not resident."""

    def least_seconds(self, work: int, transferred: int) -> float:
        """Returns a lower bound on the time to do `work` and to move `transferred` bytes.

        It assumes the fastest device that has this many cores or multiprocessors.
        """

    def resident(self, shape: Shape, dtype: DType) -> Array:
        """Allocates an array on this device that is meant to outlast a job."""

    def copy(self, source: Array, target: Array) -> float:
        """Copies between host and resident arrays, and returns the seconds that it took."""

    def host_memory(self, size: int) -> Array:
        """Allocates `size` bytes of the host memory that this device reads and writes fastest."""

    def free_memory(self) -> int | None:
        """Returns the device's free bytes, or None if it has no memory but the host's."""

    def limit_memory(self, size: int) -> None: ...

    def held_memory(self) -> int:
        """Returns the bytes of device memory that jobs hold or that are cached for later jobs."""

    def trim_memory(self) -> None:
        """Frees the memory that is cached for later jobs."""

    def check(self) -> None:
        """Raises DeviceLostError if the device can no longer be trusted."""


def is_cupy(value: object) -> bool:
    cupy = sys.modules.get("cupy")
    return cupy is not None and isinstance(value, cupy.ndarray)
