"""Makes the request for a traced graph's value and gradients, and reads its reply."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

from gradserve.tracing.capture import Graph, Output
from gradserve_core.dtypes import has_gradient


class GraphRequest(NamedTuple):
    """`read` gives the value, the aux and the gradients by position, where they were asked for."""

    path: str
    body: dict[str, Any]
    read: Callable[[Any], tuple[Any, Any, dict[int, Any]]]


def differentiate(graph: Graph, out_grads: Sequence[Any] | None, with_value: bool) -> GraphRequest:
    """`out_grads` has a tensor for each output, or is None for a 0-d one. If it is empty, no
    gradient is taken.
    """
    outputs = graph.value.outputs
    wrt = graph.wrt if out_grads is None or out_grads else []
    if len(outputs) == 1 and has_gradient(outputs[0].type.dtype) and not graph.aux.outputs:
        return _with_one_output(graph, wrt, out_grads, with_value)
    inputs, steps = dict(graph.inputs), graph.steps
    wanted = {f"out{n}": each.name for n, each in enumerate(outputs * with_value)}
    wanted |= {f"aux{n}": each.name for n, each in enumerate(graph.aux.outputs * (not out_grads))}
    if wrt:
        pairs = zip(outputs, out_grads or [1], strict=True)
        seeded = [pair for pair in pairs if has_gradient(pair[0].type.dtype) or not out_grads]
        inputs |= {f"seed{n}": seed for n, (_, seed) in enumerate(seeded) if out_grads}
        seeds = [f"seed{n}" for n in range(len(seeded))] if out_grads else [1]
        names = [*(out.name for out, _ in seeded), *wanted.values()]
        inputs, step = wrapped("vjp", inputs, steps, wrt, names)
        steps, first = [step | {"out_grads": seeds}], len(wrt) + len(seeded)
        wanted = {key: f"{step['name']}.{n}" for n, key in enumerate(wanted, first)}
        wanted |= {name: f"{step['name']}.{n}" for n, name in enumerate(wrt)}

    def read(reply: Any) -> tuple[Any, Any, dict[int, Any]]:
        found = reply["outputs"]
        value = graph.value.filled(_numbered(found, "out", outputs)) if with_value else None
        aux = None if out_grads else graph.aux.filled(_numbered(found, "aux", graph.aux.outputs))
        return value, aux, graph.gradients(found) if wrt or not graph.wrt else {}

    return GraphRequest("run", {"inputs": inputs, "steps": steps, "outputs": wanted}, read)


def wrapped(
    op: str,
    inputs: Mapping[str, Any],
    steps: list[dict[str, Any]],
    x: Sequence[str],
    outputs: Sequence[str],
) -> tuple[dict[str, Any], dict[str, Any]]:
    """Puts the steps into one step, as a function of the inputs x. Those get `outer` names."""
    function = {"inputs": list(x), "steps": steps, "outputs": list(outputs)}
    step = {"name": op, "op": op, "function": function, "x": [outer(name) for name in x]}
    return {outer(n) if n in x else n: tensor for n, tensor in inputs.items()}, step


def outer(name: str) -> str:
    return f"{name} outside"


def _with_one_output(
    graph: Graph, wrt: list[str], out_grads: Sequence[Any] | None, with_value: bool
) -> GraphRequest:
    """Every server knows this route, the first release's too."""
    body: dict[str, Any] = {"inputs": graph.inputs, "steps": graph.steps}
    body["output"] = graph.value.outputs[0].name
    body |= {
        "wrt": wrt,
        "return_out": with_value,
        **({"out_grad": out_grads[0]} if out_grads else {}),
    }

    def read(reply: Any) -> tuple[Any, Any, dict[int, Any]]:
        value = graph.value.filled([reply["out"]]) if with_value else None
        gradients = graph.gradients(reply["grads"]) if wrt or not graph.wrt else {}
        return value, graph.aux.filled([]), gradients

    return GraphRequest("grad", body, read)


def _numbered(found: Mapping[str, Any], stem: str, outputs: Sequence[Output]) -> list[Any]:
    return [found[f"{stem}{number}"] for number in range(len(outputs))]
