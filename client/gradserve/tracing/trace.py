"""Records the steps that a function takes, in the form that a request has them."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

import numpy as np

from gradserve_core.errors import TraceError

_current: ContextVar["Trace | None"] = ContextVar("trace", default=None)
# Arrays are looked up by about this many of their bytes, and then compared whole.
SAMPLED_BYTES = 4096


class Scope:
    """The steps of the outermost function, or of one that a transformation has been given."""

    def __init__(self, depth: int) -> None:
        self.depth, self.is_open = depth, True
        # By name: the step, and the names that it reads.
        self.steps: dict[str, tuple[dict[str, Any], Sequence[str]]] = {}

    def needed_for(self, outputs: Iterable[str]) -> tuple[list[dict[str, Any]], set[str]]:
        """The steps that the outputs need, and the names that those read from outside."""
        needed, steps = set(map(_step_name, outputs)), []
        for name, (step, reads) in reversed(self.steps.items()):
            if name in needed:
                steps.append(step)
                needed.remove(name)
                needed.update(map(_step_name, reads))
        return steps[::-1], needed


class Trace:
    """A step goes into the outermost scope that has all of its operands."""

    def __init__(self, unchanging: Iterable[object]) -> None:
        self._unchanging = {id(each): each for each in unchanging}
        self._outermost, self.depth = Scope(0), 0
        self._scopes: dict[str, Scope] = {}
        self._inputs: dict[str, Any] = {}
        # Each handle or unchanging array is kept, so that its id stays its own.
        self._by_id: dict[int, tuple[Any, str]] = {}
        self._by_contents: dict[object, list[tuple[bytes, str]]] = {}
        # It is set while a NumPy call is being traced, which may itself make NumPy calls.
        self.is_in_call = False

    @staticmethod
    def active() -> "Trace | None":
        return _current.get()

    @contextmanager
    def recording(self) -> Iterator[None]:
        if _current.get() is not None:
            detail = "a client cannot be called inside a traced function; there, use gradserve's"
            raise TraceError(f"{detail} own grad, jvp, vjp, jacobian, hessian, hvp and vmap")
        token = _current.set(self)
        try:
            yield
        finally:
            _current.reset(token)

    @contextmanager
    def inner_scope(self) -> Iterator[Scope]:
        self.depth += 1
        scope = Scope(self.depth)
        try:
            yield scope
        finally:
            self.depth, scope.is_open = self.depth - 1, False

    def new_name(self, stem: str, scope: Scope) -> str:
        self._scopes[name := f"{stem}{len(self._scopes)}"] = scope
        return name

    def scope_of(self, name: str) -> Scope:
        if not (scope := self._scopes[_step_name(name)]).is_open:
            detail = "a value is left over from a function that grad, vmap or the like was given"
            raise TraceError(f"{detail}; return it from that function, as has_aux allows")
        return scope

    def input(self, tensor: Any) -> str:
        self._inputs[name := self.new_name("x", self._outermost)] = tensor
        return name

    def argument(self, tensor: Any) -> str:
        """An input that is sent uncopied, and only once if it is given twice."""
        if id(tensor) not in self._by_id:
            self._by_id[id(tensor)] = tensor, self.input(tensor)
        return self._by_id[id(tensor)][1]

    def constant(self, tensor: Any) -> str:
        """An input that is sent once however often it is used, as it was at each use."""
        if not isinstance(tensor, np.ndarray) or id(tensor) in self._unchanging:
            return self.argument(tensor)
        data = tensor.tobytes()
        sample = data[:: len(data) // SAMPLED_BYTES | 1]
        alike = self._by_contents.setdefault((tensor.dtype, tensor.shape, sample), [])
        if not (name := next((name for known, name in alike if known == data), None)):
            name = self.input(np.frombuffer(data, tensor.dtype).reshape(tensor.shape))
            alike.append((data, name))
        return name

    def step(self, op: str, arguments: Mapping[str, Any], reads: Sequence[str]) -> str:
        scope = self._outermost
        for name in reads:
            if (own := self.scope_of(name)).depth > scope.depth:
                scope = own
        name = self.new_name(op, scope)
        scope.steps[name] = ({"name": name, "op": op, **arguments}, reads)
        return name

    def request(
        self, outputs: Sequence[str], wrt: Sequence[str] = ()
    ) -> tuple[dict[str, Any], list[dict[str, Any]]]:
        """The inputs and the steps that the outputs need."""
        for name in outputs:
            self.scope_of(name)
        steps, needed = self._outermost.needed_for([*outputs, *wrt])
        return {name: tensor for name, tensor in self._inputs.items() if name in needed}, steps


def _step_name(name: str) -> str:
    """A step's further results have its name, a dot and more."""
    return name.partition(".")[0]
