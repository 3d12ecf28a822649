"""Every step that a request may have, and what kind of value each of its arguments takes."""

import inspect
from collections.abc import Callable, Sequence
from typing import Any, Literal, TypeAlias

from gradserve_compiler.reading import transformations
from gradserve_core import steps
from gradserve_core.ir import Value

Kind: TypeAlias = Literal["operand", "operands", "function", "option"]

STEPS: dict[str, Callable[..., Any]] = steps.STEPS | transformations.STEPS
PARAMETERS = {op: inspect.signature(step).parameters for op, step in STEPS.items()}


def kind_of(annotation: Any) -> Kind:
    if annotation in (Value, Value | None):
        return "operand"
    if annotation == Sequence[Value]:
        return "operands"
    return "function" if annotation is transformations.Function else "option"


KINDS = {
    op: {name: kind_of(each.annotation) for name, each in parameters.items()}
    for op, parameters in PARAMETERS.items()
}
