"""A request's arguments, read from the signature of the function that checks them."""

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
    """With `keep`, also that argument, which is the service's own."""
    parameters = inspect.signature(check).parameters
    own = {name: Parameter(each.annotation, each.default) for name, each in parameters.items()}
    return own | {"keep": Parameter(bool, False)} if keep else own
