"""A traced function whose arguments are a framework's tensors."""

import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any

from gradserve.adapters import registry
from gradserve.tracing.batching import batched
from gradserve.tracing.capture import capture
from gradserve.tracing.values import Symbolic
from gradserve_core.dtypes import DType, Shape
from gradserve_core.errors import InvalidArgumentError


class Slot(Symbolic):
    """Stands for the tensor argument with that number, until a call has it."""

    def __init__(self, number: int, shape: Shape, dtype: DType) -> None:
        self.number, self.shape, self.dtype = number, shape, dtype


def with_slots(
    arguments: Sequence[Any], outlines: Sequence[tuple[Shape, DType] | None]
) -> list[Any]:
    """The arguments, with a slot for each that has an outline, which is each framework tensor."""
    if not any(outlines):
        raise InvalidArgumentError("none of the function's arguments is the framework's tensor")
    numbers = itertools.count()
    pairs = zip(arguments, outlines, strict=True)
    return [Slot(next(numbers), *outline) if outline else each for each, outline in pairs]


class Function:
    """Traced once, so that the backward is of what the forward computed."""

    def __init__(self, function: Callable[..., Any], arguments: Sequence[Any]) -> None:
        slots = {place: each for place, each in enumerate(arguments) if isinstance(each, Slot)}
        varying = [place for place, slot in slots.items() if slot.dtype.kind in "fcV"]
        self._graph = graph = capture(function, arguments, {}, varying, copy=True)
        numbers = (slots[place].number for place in varying)
        self._names = dict(zip(numbers, graph.options["wrt"], strict=True))
        self.shape, self.dtype = graph.shape, graph.dtype
        registry.register(self)

    def forward(self, engine: Any, tensors: Sequence[Any], batch: Shape = ()) -> Any:
        out = engine._run_graph(self._request(tensors, batch) | {"wrt": []})["out"]
        return out.reshape((*batch, *self.shape))

    def backward(
        self,
        engine: Any,
        tensors: Sequence[Any],
        out_grad: Any,
        wanted: Sequence[bool],
        batch: Shape,
    ) -> list[Any]:
        numbers = [number for number, is_wanted in enumerate(wanted) if is_wanted]
        options = {"wrt": [self._names[number] for number in numbers], "return_out": False}
        request = self._request(tensors, batch) | options | {"out_grad": _merged(out_grad, batch)}
        grads = engine._run_graph(request)["grads"]
        return [grads[self._names[n]].reshape(tuple(tensors[n].shape)) for n in numbers]

    def _request(self, tensors: Sequence[Any], batch: Shape) -> dict[str, Any]:
        graph = self._graph
        slots = {name: each for name, each in graph.inputs.items() if isinstance(each, Slot)}
        given = {name: _merged(tensors[slot.number], batch) for name, slot in slots.items()}
        options = batched(graph, slots, math.prod(batch)) if batch else graph.options
        return {"inputs": graph.inputs | given, **options}


def _merged(tensor: Any, batch: Shape) -> Any:
    """With the batch as one axis."""
    return tensor.reshape((math.prod(batch), *tensor.shape[len(batch) :])) if batch else tensor
