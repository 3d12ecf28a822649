"""Traces a function for one signature, and maps its calls' trees to a program's tensors."""

from collections.abc import Callable, Collection, Sequence
from copy import deepcopy
from itertools import compress
from typing import Any

import numpy as np

from gradserve.handles import Handle
from gradserve.jit.preparing import Preparation
from gradserve.jit.signatures import Arguments
from gradserve.tracing.buffers import buffered
from gradserve.tracing.capture import Output, capture_on, keeping_symbolic
from gradserve.tracing.trace import Trace
from gradserve.tracing.values import Traced, is_contiguous, starts_as_array


class Program(Preparation):
    """`masks` has the places of the masks that keep their elements, and so are constants."""

    def __init__(
        self,
        function: Callable[..., Any],
        arguments: Arguments,
        keep: Any,
        masks: Collection[int] = (),
    ) -> None:
        trace, places = Trace([]), {}

        def on_stand_ins() -> Any:
            leaves = list(arguments.leaves)
            for place in arguments.varying:
                if place in masks:
                    leaves[place] = buffered(np.array(leaves[place]))
                else:
                    leaves[place] = _stand_in(trace, leaves[place])
                    places[leaves[place].name] = place
            positional, keywords = arguments.rebuilt(leaves)
            return function(*positional, **keywords)

        graph, kept = capture_on(trace, on_stand_ins, keep)
        # An argument that no result needs is never sent.
        self._places = {name: places[name] for name in graph.inputs if name in places}
        closed_over = {name: x for name, x in graph.inputs.items() if name not in places}
        self._handles = {name: x for name, x in closed_over.items() if isinstance(x, Handle)}
        constants = {name: x for name, x in closed_over.items() if name not in self._handles}
        inputs = {name: x for name, x in graph.inputs.items() if name not in constants}
        outputs = {str(number): each.name for number, each in enumerate(graph.value.outputs)}
        super().__init__(inputs, constants, graph.steps, outputs)
        self.kept = list(compress(outputs, kept))
        # This is the number of tensor bytes in a call's reply.
        self.reply_bytes = sum(
            each.type.nbytes for each, k in zip(graph.value.outputs, kept, strict=True) if not k
        )
        keys = iter(outputs)
        self._structure = graph.value.structure
        self._leaves = [
            (next(keys), None) if isinstance(leaf, Output) else (None, deepcopy(leaf))
            for leaf in graph.value.leaves
        ]

    def inputs(self, leaves: Sequence[Any]) -> dict[str, Any]:
        inputs = dict(self._handles)
        for name, place in self._places.items():
            leaf = leaves[place]
            inputs[name] = leaf if type(leaf) is Handle else np.asarray(leaf)  # type: ignore[assignment]
        return inputs

    def result(self, outputs: dict[str, Any]) -> Any:
        """A result that was not traced is copied, since the caller may write into it."""
        leaves = [outputs[key] if key else deepcopy(fixed) for key, fixed in self._leaves]
        return self._structure.unflatten(leaves)


def _stand_in(trace: Trace, leaf: Any) -> Traced:
    """Each leaf is an input of its own, since two that are one array now may differ later."""
    tensor = keeping_symbolic(leaf)
    found = Traced(trace, trace.input(tensor), tensor.shape, tensor.dtype)
    found.is_weak = type(leaf) is float
    found.is_contiguous = isinstance(leaf, Handle) or is_contiguous(leaf)
    return found.as_array(starts_as_array(leaf))
