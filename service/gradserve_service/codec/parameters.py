"""Reads a request's parameters from the signature of the function that checks them."""

import inspect
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from gradserve_core.dtypes import Tensor


class Parameter(NamedTuple):
    annotation: Any
    default: Any

    @property
    def required(self) -> bool:
        return self.default is inspect.Parameter.empty

    @property
    def holds_tensors(self) -> bool:
        return self.annotation in (Tensor, Tensor | None, Mapping[str, Tensor])


def parameters_of(check: Callable[..., object], keep: bool = True) -> dict[str, Parameter]:
    """Returns `check`'s parameters, and by default also `keep`, which the service handles."""
    parameters = inspect.signature(check).parameters
    own = {name: Parameter(each.annotation, each.default) for name, each in parameters.items()}
    return own | {"keep": Parameter(bool, False)} if keep else own
