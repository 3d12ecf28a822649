"""What an op is: a function that checks its arguments and describes the work as a Job."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import cache
from importlib import import_module
from typing import Any, NamedTuple, Protocol, TypeAlias

from gradserve_core.dtypes import DType, Shape
from gradserve_core.errors import TooLargeError

# NumPy's or CuPy's. CuPy ships no annotations.
Array: TypeAlias = Any


class Tensor(Protocol):
    """Marks an op's tensor arguments. Checks see only this much of them."""

    @property
    def shape(self) -> Shape: ...
    @property
    def dtype(self) -> DType: ...


class Job(NamedTuple):
    """Checked work that has allocated nothing yet.

    `family` is a package with the modules `cpu` and `cuda`. A device calls the `run` of one of
    them with `spec`, the inputs and the outputs, all C-ordered. Outputs come uninitialised.
    """

    family: str
    spec: object
    inputs: Mapping[str, Array]
    outputs: Mapping[str, Shape]
    dtype: DType

    @property
    def output_size(self) -> int:
        return sum(map(math.prod, self.outputs.values()))

    @property
    def output_bytes(self) -> int:
        return self.output_size * self.dtype.itemsize

    @property
    def device_bytes(self) -> int:
        """At least what a run from the host takes. A test holds the plans' scratch to an eighth."""
        tensors = self.output_bytes + sum(array.nbytes for array in self.inputs.values())
        return tensors + tensors // 8

    def allocate(
        self, empty: Callable[[Shape, DType], Array], into: Mapping[str, Array]
    ) -> dict[str, Array]:
        """The outputs: those in `into`, and new ones for the rest."""
        if self.output_size >= 2**59:
            raise TooLargeError(f"no array can hold {self.output_size:,} elements")
        return {
            name: into[name] if name in into else empty(shape, self.dtype)
            for name, shape in self.outputs.items()
        }

    def run(self, backend: str, inputs: Mapping[str, Array], outputs: Mapping[str, Array]) -> None:
        if self.output_size:
            implementation(self.family, backend)(self.spec, **inputs, **outputs)


@cache
def implementation(family: str, backend: str) -> Any:
    # Imported on first use: Numba is slow to load, and CuPy may be absent.
    return import_module(f"{family}.{backend}").run


@dataclass(frozen=True)
class Op:
    """An op as the service sees it. `check` takes the request's arguments by name."""

    name: str
    check: Callable[..., Job]
    dtypes: tuple[DType, ...]
    example: Mapping[str, object]
    outputs: tuple[str, ...] = ("x_grad",)
