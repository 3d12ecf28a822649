"""An op's request arguments, read from its signature."""

import inspect
from typing import Any, NamedTuple

from gradserve_kernels.job import Op, Tensor


class Parameter(NamedTuple):
    annotation: Any
    default: Any

    @property
    def required(self) -> bool:
        return self.default is inspect.Parameter.empty

    @property
    def is_tensor(self) -> bool:
        return self.annotation in (Tensor, Tensor | None)


def parameters_of(op: Op) -> dict[str, Parameter]:
    parameters = inspect.signature(op.check).parameters
    return {name: Parameter(each.annotation, each.default) for name, each in parameters.items()}
