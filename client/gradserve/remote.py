"""A client's methods, written once for both clients. Each makes a call and says how to read it."""

from abc import abstractmethod
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import wraps
from typing import Any, Generic, TypeVar, cast

import numpy as np

from gradserve.handles import Handle
from gradserve.http.calls import Call, unique_id
from gradserve.http.wire import Body
from gradserve.registry import Findable
from gradserve.tracing.capture import Graph, capture, keeping_symbolic
from gradserve_core.errors import InvalidArgumentError
from gradserve_core.gradients import Gradient, Gradients, OpArguments, Pair
from gradserve_core.operands import as_arrays, check_writable

Info = TypeVar("Info")
Kept = TypeVar("Kept")


class Remote(Findable, Gradients[Gradient, Pair], Generic[Gradient, Pair, Info, Kept]):
    def __init__(self) -> None:
        self._session = unique_id()

    @abstractmethod
    def _perform(self, call: Call) -> Any: ...

    def info(self) -> Info:
        """The server's version, device, ops and limits."""
        return cast(Info, self._perform(Call("GET", "info")))

    def put(self, tensor: Any) -> Kept:
        """Keeps a tensor on the server, until it is freed or goes unused for too long."""
        (array,) = _arrays({"tensor": tensor}).values()
        return cast(Kept, self._post("tensors", array, [array], keep=True))

    def value_and_grad(
        self, function: Callable[..., Any], argnums: int | Sequence[int] = 0, *, keep: bool = False
    ) -> Callable[..., Any]:
        """A function that gives `function`'s 0-d value and its gradient, in one request.

        `function` is plain NumPy, and is traced anew at each call. For several `argnums` the
        gradient is a tuple. With `keep` the results are handles.
        """
        return self._differentiated(function, argnums, keep, with_value=True)

    def grad(
        self, function: Callable[..., Any], argnums: int | Sequence[int] = 0, *, keep: bool = False
    ) -> Callable[..., Any]:
        """`value_and_grad` without the value, and without the work that only it needs."""
        return self._differentiated(function, argnums, keep, with_value=False)

    def vjp(
        self,
        function: Callable[..., Any],
        *arguments: Any,
        argnums: int | Sequence[int] | None = None,
        keep: bool = False,
    ) -> Any:
        """`function(*arguments)`, of any shape, and a function from its gradient to theirs.

        That gives a tuple, with None for an argument that is not floating, unless `argnums` picks.
        Each use of it is a request that computes the forward again, so the server holds nothing.
        """
        varying = [place for place, each in enumerate(arguments) if _has_gradient(each)]
        graph = capture(
            function, arguments, {}, _listed(varying if argnums is None else argnums), True
        )

        def pick(reply: Any) -> Any:
            if argnums is not None:
                return _gradients(graph, argnums, reply)
            found = dict(zip(varying, graph.gradients(reply), strict=True))
            return tuple(map(found.get, range(len(arguments))))

        def pullback(out_grad: Any) -> Any:
            return self._run(graph, pick, keep, out_grad=out_grad)

        return self._run(graph, lambda reply: (reply["out"], pullback), keep, True, wrt=[])

    def _differentiated(
        self,
        function: Callable[..., Any],
        argnums: int | Sequence[int],
        keep: bool,
        with_value: bool,
    ) -> Callable[..., Any]:
        @wraps(function)
        def differentiated(*arguments: Any, **keywords: Any) -> Any:
            graph = capture(function, arguments, keywords, _listed(argnums))
            if graph.shape:
                detail = f"the function's result has shape {list(graph.shape)}, and must be 0-d"
                raise InvalidArgumentError(f"{detail}; sum it, or use vjp")

            def pick(reply: Any) -> Any:
                gradients = _gradients(graph, argnums, reply)
                return (reply["out"], gradients) if with_value else gradients

            return self._run(graph, pick, keep, with_value)

        return differentiated

    def _run(
        self,
        graph: Graph,
        pick: Callable[[Any], Any],
        keep: bool = False,
        return_out: bool = False,
        **changes: Any,
    ) -> Any:
        request = {"inputs": graph.inputs, **graph.options, "return_out": return_out, **changes}
        if "out_grad" in changes:
            request |= _arrays({"out": np.zeros((), graph.dtype), "out_grad": changes["out_grad"]})
            del request["out"]
        return self._run_graph(request | {"keep": keep}, pick)

    def _run_graph(self, request: Mapping[str, Any], pick: Callable[[Any], Any] = dict) -> Any:
        tensors = [*request["inputs"].values(), request.get("out_grad")]
        return self._post("grad", request, tensors, request.get("keep", False), pick)

    def _compute(self, task: OpArguments) -> Any:
        for array in task.into.values():
            check_writable(array, np.ndarray)
        if len(task.into) == 2 and np.may_share_memory(*task.into.values()):
            raise InvalidArgumentError("into's two arrays overlap; give each its own", "into")
        if task.keep and task.into:
            raise InvalidArgumentError("a gradient that is kept cannot go `into` an array", "into")
        # An option that is an array must not go as a tensor.
        request = {
            k: v.tolist() if isinstance(v, np.ndarray) else v for k, v in task.options.items()
        }
        tensors = _arrays(task.tensors)
        request |= {"keep": task.keep, **tensors} if task.keep else tensors
        return self._post(
            f"grad/{task.op}", request, tensors.values(), task.keep, task.pick, task.into
        )

    def _post(
        self,
        path: str,
        request: Any,
        tensors: Iterable[Any],
        keep: bool,
        pick: Callable[[Any], Any] = lambda reply: reply,
        into: Mapping[str, Any] = {},
    ) -> Any:
        """Refs are made where the ones that are used live, which a cluster knows by the session."""
        sessions = [each._session for each in tensors if isinstance(each, Handle)]
        session = sessions[0] if sessions else self._session if keep else ""

        def with_handles(reply: Any) -> Any:
            if isinstance(reply.get("ref"), str):
                return Handle(self._perform, session, reply)
            return {name: with_handles(each) for name, each in reply.items()}

        read = (lambda reply: pick(with_handles(reply))) if keep else pick
        once = unique_id() if keep else ""
        return self._perform(Call("POST", path, Body(request), into, read, session, once))


def _arrays(operands: Mapping[str, object]) -> dict[str, Any]:
    return as_arrays(operands, keeping_symbolic)


def _has_gradient(argument: object) -> bool:
    if not hasattr(argument, "dtype"):
        return isinstance(argument, float | complex | list)
    dtype = argument.dtype
    if not isinstance(dtype, np.dtype):
        dtype = _arrays({"an argument": argument})["an argument"].dtype
    return dtype.kind in "fcV"


def _listed(argnums: int | Sequence[int]) -> Sequence[int]:
    return argnums if isinstance(argnums, Sequence) else [argnums]


def _gradients(graph: Graph, argnums: int | Sequence[int], reply: Any) -> Any:
    gradients = graph.gradients(reply)
    return gradients if isinstance(argnums, Sequence) else gradients[0]
