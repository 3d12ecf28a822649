"""An op is a function that checks its arguments and describes the work as a `Job`."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from functools import cache
from importlib import import_module
from typing import Any, NamedTuple, TypeAlias

from gradserve_core.dtypes import DType, Shape, TensorType
from gradserve_core.errors import InvalidArgumentError, TooLargeError

# An array is NumPy's or CuPy's. It is typed as Any because CuPy ships no annotations.
Array: TypeAlias = Any
# A GPU's allocator rounds each buffer up to a multiple of this many bytes.
GRANULE = 512
# A replay has one block for all its buffers, with room for gaps, and its libraries take more.
REPLAY_SCRATCH = 3
# On a GPU these families queue nothing but their own kernels, so a CUDA graph can hold them.
QUEUING = {
    f"gradserve_kernels.{name}"
    for name in [
        "elementwise",
        "generated",
        "index.gather",
        "index.search",
        "reduce.backward",
        "reduce.forward",
        "scan.backward",
        "scan.forward",
    ]
}


class Culprit(NamedTuple):
    """A culprit is the field of a request, with a description, that is blamed for too much work."""

    field: str
    description: str

    def blamed_for(self, error: InvalidArgumentError) -> InvalidArgumentError:
        return InvalidArgumentError(f"{self.description}: {error.detail}", self.field)


class Job(NamedTuple):
    """A job is work whose arguments have been checked, and which has allocated nothing yet.

    `family` names a package with the modules `cpu` and `cuda`. A device calls the `run` of one of
    them with `spec`, the inputs and the outputs, all C-ordered. Outputs come uninitialised.
    `cpu.workspace` takes the same arguments, and returns the bytes that its threads need for
    chunks.
    """

    family: str
    spec: object
    inputs: Mapping[str, Array]
    outputs: Mapping[str, TensorType]
    # A job sets its scratch bytes here if they may exceed an eighth of its tensors' bytes.
    known_scratch: int | None = None
    # A job sets its work here if that is more than reading or writing each tensor once.
    known_work: int | None = None
    kernel_runs: int = 1
    # A graph's job names the step that has the most work.
    heaviest_step: Culprit | None = None
    # If all jobs that share this map make the same launches, a GPU keeps recordings of them here.
    # Their scratch must then be `REPLAY_SCRATCH` times what the launches need.
    recordings: dict[object, Any] | None = None

    @property
    def scratch_bytes(self) -> int:
        if self.known_scratch is not None:
            return self.known_scratch
        return total_bytes([*self.inputs.values(), *self.outputs.values()]) // 8

    @property
    def work(self) -> int:
        """Returns a low estimate of the work, where a unit is a float32 add or four bytes moved."""
        if self.known_work is not None:
            return self.known_work
        return total_bytes([*self.inputs.values(), *self.outputs.values()]) // 4

    def allocate(
        self, empty: Callable[[Shape, DType], Array], into: Mapping[str, Array]
    ) -> dict[str, Array]:
        """Returns the output arrays, taking those in `into` and allocating the rest."""
        for output in self.outputs.values():
            if output.size >= 2**59:
                raise TooLargeError(f"no array can hold {output.size:,} elements")
        return {
            name: into[name] if name in into else empty(*output)
            for name, output in self.outputs.items()
        }

    def run(self, backend: str, inputs: Mapping[str, Array], outputs: Mapping[str, Array]) -> None:
        if any(output.size for output in outputs.values()):
            implementation(self.family, backend).run(self.spec, **inputs, **outputs)


def total_bytes(tensors: Iterable[Array]) -> int:
    return sum([tensor.nbytes for tensor in tensors])


@cache
def implementation(family: str, backend: str) -> Any:
    # Back ends are imported on first use, since Numba is slow to load and CuPy may be absent.
    return import_module(f"{family}.{backend}")


@dataclass(frozen=True)
class Op:
    """Describes an op to the service. `check` takes the request's arguments by name."""

    name: str
    check: Callable[..., Job]
    dtypes: tuple[DType, ...]
    example: Mapping[str, object]
    outputs: tuple[str, ...] = ("x_grad",)
