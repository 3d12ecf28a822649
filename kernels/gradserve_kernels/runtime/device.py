"""What the CPU and a GPU both offer to those who run jobs."""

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
    # How many threads calling `run_from_host` keep it busy.
    workers: int

    def run(self, job: Job, into: Mapping[str, Array]) -> dict[str, Array]:
        """The job's outputs, on this device. Inputs that are elsewhere are copied to it."""

    def run_from_host(self, job: Job, outputs: Mapping[str, Array]) -> dict[str, float]:
        """Fills `outputs`, and returns seconds by phase. Tensors are on the host or resident."""

    def peak_memory(self, job: Job, uploads: Sequence[Array], keep: bool) -> int:
        """The bytes to claim for a job. `uploads` are the inputs that are not resident."""

    def least_seconds(self, work: int, transferred: int) -> float:
        """The time of that work, and of moving those bytes, on the fastest device of this size."""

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


def is_cupy(value: object) -> bool:
    cupy = sys.modules.get("cupy")
    return cupy is not None and isinstance(value, cupy.ndarray)
