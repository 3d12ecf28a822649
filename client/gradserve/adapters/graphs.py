"""A traced function whose arguments are a framework's tensors."""

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from gradserve import registry
from gradserve.graph_requests import outer, wrapped
from gradserve.tracing.capture import capture
from gradserve.tracing.values import Symbolic
from gradserve_core.dtypes import SPELLINGS, Shape, has_gradient, unsupported_dtype
from gradserve_core.errors import InvalidArgumentError, TraceError


class Argument(NamedTuple):
    """A framework's tensor by its `shape` and `dtype`, a handle by its id, or else a `value`.

    It has a `keyword` if it was passed by one. Unless it `is_array`, a 0-d tensor is a scalar.
    """

    shape: Shape | None = None
    dtype: str = ""
    handle: int = 0
    keyword: str = ""
    is_array: bool = True
    value: Any = None


class Source(registry.Findable):
    """A function, which torch.compile would take for any other with the same code."""

    def __init__(self, function: Callable[..., Any]) -> None:
        self.function = function


class Slot(Symbolic):
    """Stands for the tensor argument with that number, until a call has it."""

    def __init__(self, number: int, shape: Shape, dtype: str, is_array: bool) -> None:
        if dtype not in SPELLINGS:
            raise unsupported_dtype("a tensor argument", dtype)
        super().__init__(shape, SPELLINGS[dtype])
        self.number, self.is_array = number, is_array


class Function(registry.Findable):
    """Traced once, so that the backward is of what the forward computed."""

    def __init__(self, source: int, given: Sequence[Argument]) -> None:
        places = [place for place, each in enumerate(given) if each.dtype]
        if not places:
            raise InvalidArgumentError("no argument is the framework's tensor")
        arguments = [registry.find(each.handle) if each.handle else each.value for each in given]
        for number, place in enumerate(places):
            tensor = given[place]
            arguments[place] = Slot(number, tensor.shape or (), tensor.dtype, tensor.is_array)

        def with_keywords(*values: Any) -> Any:
            pairs = [(each.keyword, value) for value, each in zip(values, given, strict=True)]
            keywords = {keyword: value for keyword, value in pairs if keyword}
            function = registry.find(source).function
            return function(*(value for keyword, value in pairs if not keyword), **keywords)

        varying = [place for place in places if has_gradient(arguments[place].dtype)]
        self._graph = graph = capture(with_keywords, arguments, {}, varying, copy=True)
        self._names = dict(zip(map(places.index, varying), graph.wrt, strict=True))
        if not graph.value.structure.is_leaf():
            raise TraceError("a function that is offloaded must return one tensor")
        self._output, (self.shape, self.dtype) = graph.value.outputs[0]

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
        names = {n: outer(self._names[n]) if batch else self._names[n] for n in numbers}
        options = {"wrt": list(names.values()), "return_out": False}
        request = self._request(tensors, batch) | options | {"out_grad": _merged(out_grad, batch)}
        grads = engine._run_graph(request)["grads"]
        return [grads[names[n]].reshape(tuple(tensors[n].shape)) for n in numbers]

    def _request(self, tensors: Sequence[Any], batch: Shape) -> dict[str, Any]:
        graph = self._graph
        slots = {name: each for name, each in graph.inputs.items() if isinstance(each, Slot)}
        given = {name: _merged(tensors[slot.number], batch) for name, slot in slots.items()}
        inputs = graph.inputs | given
        if not batch:
            return {"inputs": inputs, "steps": graph.steps, "output": self._output}
        inputs, step = wrapped("vmap", inputs, graph.steps, list(slots), [self._output])
        return {"inputs": inputs, "steps": [step], "output": step["name"]}


def _merged(tensor: Any, batch: Shape) -> Any:
    """With the batch as one axis."""
    return tensor.reshape((math.prod(batch), *tensor.shape[len(batch) :])) if batch else tensor
