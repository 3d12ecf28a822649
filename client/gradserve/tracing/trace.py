"""The steps that a function takes, recorded as a graph's request."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

import numpy as np

from gradserve_core.dtypes import Shape
from gradserve_core.errors import TraceError

_current: ContextVar["Trace | None"] = ContextVar("trace", default=None)


class Trace:
    def __init__(self, unchanging: Sequence[object]) -> None:
        self._unchanging = {id(each): each for each in unchanging}
        self.shapes: dict[str, Shape] = {}
        self._inputs: dict[str, Any] = {}
        self._steps: dict[str, tuple[dict[str, Any], list[str]]] = {}
        # By id. Each object is kept, so that its id stays its own.
        self._constants: dict[int, tuple[Any, str]] = {}

    @staticmethod
    def active() -> "Trace | None":
        return _current.get()

    @contextmanager
    def recording(self) -> Iterator[None]:
        if _current.get() is not None:
            raise TraceError("a traced function cannot take a gradient: no second derivatives")
        token = _current.set(self)
        try:
            yield
        finally:
            _current.reset(token)

    def input(self, tensor: Any) -> str:
        name = f"x{len(self._inputs)}"
        self._inputs[name] = tensor
        return name

    def constant(self, tensor: Any) -> str:
        """An input that is sent once however often it is used, as it was at each use."""
        may_change = isinstance(tensor, np.ndarray) and id(tensor) not in self._unchanging
        _, name = self._constants.get(id(tensor), (None, None))
        if name is None or (may_change and not np.array_equal(tensor, self._inputs[name])):
            name = self.input(tensor.copy() if may_change else tensor)
            self._constants[id(tensor)] = (tensor, name)
        return name

    def step(self, op: str, arguments: Mapping[str, Any], reads: list[str]) -> str:
        name = f"{op}{len(self._steps)}"
        self._steps[name] = ({"name": name, "op": op, **arguments}, reads)
        return name

    def request(self, output: str, wrt: Sequence[str]) -> tuple[dict[str, Any], dict[str, Any]]:
        """The inputs and the options, with only what the output needs."""
        needed, steps = {output, *wrt}, []
        for name, (step, reads) in reversed(self._steps.items()):
            if name in needed or f"{name}.indices" in needed:
                steps.append(step)
                needed.update(reads)
        inputs = {name: tensor for name, tensor in self._inputs.items() if name in needed}
        return inputs, {"steps": steps[::-1], "output": output, "wrt": wrt}
