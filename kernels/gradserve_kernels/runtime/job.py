"""What an op is: a function that checks its arguments and describes the work as a Job."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from functools import cache
from importlib import import_module
from typing import Any, NamedTuple, TypeAlias

from gradserve_core.dtypes import DType, Shape, TensorType
from gradserve_core.errors import TooLargeError

# NumPy's or CuPy's. CuPy ships no annotations.
Array: TypeAlias = Any
# What a GPU's allocator rounds a buffer up to.
GRANULE = 512


class Culprit(NamedTuple):
    """What an error names when a job has too much work: a field of the request, and in words."""

    field: str
    description: str


class Job(NamedTuple):
    """Checked work that has allocated nothing yet.

    `family` is a package with the modules `cpu` and `cuda`. A device calls the `run` of one of
    them with `spec`, the inputs and the outputs, all C-ordered. Outputs come uninitialised.
    The `workspace` of `cpu` takes the same, and gives the bytes that its threads need for chunks.
    """

    family: str
    spec: object
    inputs: Mapping[str, Array]
    outputs: Mapping[str, TensorType]
    # What it needs beside its tensors, if that is not an eighth of them at most.
    known_scratch: int | None = None
    # Its work, if that is more than reading and writing each tensor once.
    known_work: int | None = None
    kernel_runs: int = 1
    # For a graph: names the step that has the most work.
    heaviest_step: Culprit | None = None

    @property
    def scratch_bytes(self) -> int:
        if self.known_scratch is not None:
            return self.known_scratch
        return total_bytes([*self.inputs.values(), *self.outputs.values()]) // 8

    @property
    def work(self) -> int:
        """A lower estimate, in units of one float32 addition or of moving four bytes."""
        if self.known_work is not None:
            return self.known_work
        return total_bytes([*self.inputs.values(), *self.outputs.values()]) // 4

    def allocate(
        self, empty: Callable[[Shape, DType], Array], into: Mapping[str, Array]
    ) -> dict[str, Array]:
        """The outputs: those in `into`, and new ones for the rest."""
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
    # Imported on first use: Numba is slow to load, and CuPy may be absent.
    return import_module(f"{family}.{backend}")


@dataclass(frozen=True)
class Op:
    """An op as the service sees it. `check` takes the request's arguments by name."""

    name: str
    check: Callable[..., Job]
    dtypes: tuple[DType, ...]
    example: Mapping[str, object]
    outputs: tuple[str, ...] = ("x_grad",)
