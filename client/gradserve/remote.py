"""A client's methods, written once for both clients. Each makes a call and says how to read it."""

from collections.abc import Callable, Collection, Mapping, Sequence
from functools import partial, wraps
from itertools import compress
from typing import Any, Generic, Self, TypeVar, cast

import numpy as np

from gradserve.graph_requests import GraphRequest, differentiate
from gradserve.handles import Handle, session_of, with_names
from gradserve.http.calls import Call, unique_id
from gradserve.http.wire import Body
from gradserve.jit.functions import Jitted
from gradserve.jit.preparing import Preparation, session_for
from gradserve.keeping import Keeping, Kept
from gradserve.lost_handles import with_argument_named
from gradserve.registry import Findable
from gradserve.tracing import trees
from gradserve.tracing.capture import Output, capture, capture_run, keeping_symbolic
from gradserve_core.checks import check_result_shape
from gradserve_core.dtypes import has_gradient
from gradserve_core.errors import InvalidArgumentError
from gradserve_core.gradients import Gradient, Gradients, OpArguments, Pair
from gradserve_core.operands import as_arrays, check_writable

Info = TypeVar("Info")
Explain = Callable[[str], str]


class Remote(
    Findable, Keeping[Kept], Gradients[Gradient, Pair], Generic[Gradient, Pair, Info, Kept]
):
    def __init__(self) -> None:
        self._session = unique_id()

    def info(self) -> Info:
        """The server's version, device, ops and limits."""
        return cast(Info, self._perform(Call("GET", "info")))

    def run(self, function: Callable[..., Any], *arguments: Any, keep: Any = False) -> Any:
        """`function(*arguments)`, traced and then computed by the server in one request.

        Its arguments and its result are trees. `keep` makes handles of all results, or of some, as
        in `keep=(True, False)`. Inside the function, gradserve's grad, vmap and the like work.
        """
        graph, kept = capture_run(function, arguments, keep)
        outputs = {str(number): each.name for number, each in enumerate(graph.value.outputs)}
        request: dict[str, Any] = {"inputs": graph.inputs, "steps": graph.steps, "outputs": outputs}

        def pick(reply: Any) -> Any:
            return graph.value.filled(map(reply["outputs"].__getitem__, outputs))

        request["keep"] = list(compress(outputs, kept))
        return self._post_graph("run", request, pick, partial(with_argument_named, arguments, {}))

    def jit(
        self,
        function: Callable[..., Any],
        *,
        static_argnums: int | Sequence[int] = (),
        keep: Any = False,
        donate_argnums: int | Sequence[int] = (),
    ) -> Jitted:
        """Like `run`, but the server compiles `function`, and a call sends only its arguments.

        It is traced once for each signature of trees, shapes, dtypes and constants, so it sees what
        it closes over as that was then. Arguments in `static_argnums` are constants. Handles in
        `donate_argnums` are freed once a call has succeeded.
        """
        return Jitted(self, function, static_argnums, keep, donate_argnums)

    def value_and_grad(
        self,
        function: Callable[..., Any],
        argnums: int | Sequence[int] = 0,
        has_aux: bool = False,
        *,
        keep: bool = False,
    ) -> Callable[..., Any]:
        """A function that gives `function`'s 0-d value and its gradient, in one request.

        `function` is plain NumPy, and is traced anew at each call. The gradient has its argument's
        tree, and for several `argnums` it is a tuple. With `has_aux`, `function` returns
        `(value, aux)`, and so does this in the value's place. With `keep` the results are handles.
        """
        return self._differentiated(function, argnums, has_aux, keep, with_value=True)

    def grad(
        self,
        function: Callable[..., Any],
        argnums: int | Sequence[int] = 0,
        has_aux: bool = False,
        *,
        keep: bool = False,
    ) -> Callable[..., Any]:
        """`value_and_grad` without the value. With `has_aux` it gives `(gradient, aux)`."""
        return self._differentiated(function, argnums, has_aux, keep, with_value=False)

    def vjp(
        self,
        function: Callable[..., Any],
        *arguments: Any,
        argnums: int | Sequence[int] | None = None,
        keep: bool = False,
        has_aux: bool = False,
    ) -> Any:
        """`function(*arguments)`, which is a tree, and a function from its gradient to theirs.

        That gives a tuple, with None for an argument that is not floating, unless `argnums` picks.
        Each use of it is a request that computes the forward again, so the server holds nothing.
        With `has_aux`, `function` returns `(value, aux)`, and `aux` comes third.
        """
        graph = capture(function, arguments, {}, argnums, copy=True, has_aux=has_aux)
        explain = partial(with_argument_named, arguments, {})

        def pick(value: Any, aux: Any, gradients: dict[int, Any]) -> Any:
            if argnums is None:
                return tuple(map(gradients.get, range(len(arguments))))
            return trees.by_argnums(argnums, len(arguments), gradients)

        def pullback(out_grad: Any) -> Any:
            given = trees.leaves_like("out_grad", out_grad, graph.value.structure)
            seeds = list(map(_out_grad, graph.value.outputs, given))
            return self._differentiate(differentiate(graph, seeds, False), keep, pick, explain)

        return self._differentiate(
            differentiate(graph, [], True),
            keep,
            lambda value, aux, _: (value, pullback, aux) if has_aux else (value, pullback),
            explain,
        )

    def _differentiated(
        self,
        function: Callable[..., Any],
        argnums: int | Sequence[int],
        has_aux: bool,
        keep: bool,
        with_value: bool,
    ) -> Callable[..., Any]:
        @wraps(function)
        def differentiated(*arguments: Any, **keywords: Any) -> Any:
            graph = capture(function, arguments, keywords, argnums, has_aux=has_aux)
            trees.check_scalar(graph.value.structure, [out.type for out in graph.value.outputs])

            def pick(value: Any, aux: Any, gradients: dict[int, Any]) -> Any:
                found = trees.by_argnums(argnums, len(arguments), gradients)
                if with_value:
                    return ((value, aux) if has_aux else value), found
                return (found, aux) if has_aux else found

            explain = partial(with_argument_named, arguments, keywords)
            return self._differentiate(differentiate(graph, None, with_value), keep, pick, explain)

        return differentiated

    def _differentiate(
        self, request: GraphRequest, keep: bool, pick: Callable[..., Any], explain: Explain
    ) -> Any:
        body = request.body | {"keep": keep}
        return self._post_graph(
            request.path, body, lambda reply: pick(*request.read(reply)), explain
        )

    def _kernels(self, plans: dict[object, Any]) -> Self:
        """Gives the frameworks' adapters the `OP_grad` methods."""
        return self

    def _evaluate(
        self,
        given: Mapping[str, Any],
        constants: Mapping[str, Any],
        steps: Sequence[Any],
        outputs: Sequence[str],
        is_prepared: bool,
        plans: dict[object, Any],
    ) -> Any:
        """Runs steps for the frameworks' adapters, which keep `plans` for these steps and types."""
        inputs, named = {**given, **constants}, {str(n): name for n, name in enumerate(outputs)}

        def pick(reply: Any) -> list[Any]:
            return [reply["outputs"][key] for key in named]

        if not is_prepared:
            request = {"inputs": inputs, "steps": steps, "outputs": named}
            return self._post_graph("run", request, pick)
        if not (program := plans.get("server")):
            program = plans["server"] = Preparation(inputs, {}, steps, named)
        session = session_for(tensors := list(inputs.values()), False, self._session)
        body, explain = Body({"inputs": inputs}), partial(with_names, tensors, str)
        call = Call("POST", program.path, body, {}, pick, session, "", explain)
        return self._converse(program.calling(call))

    def _post_graph(
        self,
        path: str,
        request: Mapping[str, Any],
        pick: Callable[[Any], Any],
        explain: Explain = str,
    ) -> Any:
        tensors = [*request["inputs"].values(), request.get("out_grad")]
        return self._post(path, request, tensors, bool(request.get("keep")), pick, explain=explain)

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
        tensors: Collection[Any],
        keep: bool,
        pick: Callable[[Any], Any] = lambda reply: reply,
        into: Mapping[str, Any] = {},
        explain: Explain = str,
    ) -> Any:
        """Refs are made where the ones that are used live, which a cluster knows by the session."""
        session = session_of(tensors) or (self._session if keep else "")

        def with_handles(reply: Any) -> Any:
            if isinstance(reply, np.ndarray):
                return reply
            if isinstance(reply.get("ref"), str):
                return Handle(self._perform, session, reply)
            return {name: with_handles(each) for name, each in reply.items()}

        read = (lambda reply: pick(with_handles(reply))) if keep else pick
        once = unique_id() if keep else ""
        named = partial(with_names, tensors, explain)
        return self._perform(Call("POST", path, Body(request), into, read, session, once, named))


def _arrays(operands: Mapping[str, object]) -> dict[str, Any]:
    return as_arrays(operands, keeping_symbolic)


def _out_grad(output: Output, given: object) -> Any:
    """A list or a number takes the output's dtype. An output that is not floating needs none."""
    if not has_gradient(output.type.dtype):
        return None
    found = _arrays({"out": np.zeros((), output.type.dtype), "out_grad": given})["out_grad"]
    check_result_shape("out_grad", found, output.type.shape)
    return found
