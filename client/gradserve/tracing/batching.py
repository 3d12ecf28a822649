"""Rewrites a traced graph to run on a batch of its inputs, for JAX's vmap."""

from collections.abc import Iterable
from typing import Any

from gradserve.tracing.capture import Graph
from gradserve_core.dtypes import Shape

_OPERANDS = ("x", "y", "condition", "min", "max", "value")
_AXES = ("axis", "axes", "decrease_axes", "none_axes")
_BROADCASTING = ("y", "condition", "min", "max")


def batched(graph: Graph, inputs: Iterable[str], size: int) -> dict[str, Any]:
    """The options of a graph in which those inputs, and the output, have one more axis in front."""
    rewriter = _Rewriter(graph, set(inputs), size)
    for step in graph.options["steps"]:
        rewriter.rewrite(step)
    output = rewriter.spread(graph.options["output"])
    return graph.options | {"steps": rewriter.steps, "output": output}


class _Rewriter:
    """It relies on the tracer, which names every axis, and from the front."""

    def __init__(self, graph: Graph, batched: set[str], size: int) -> None:
        self._shapes, self._batched, self._size = graph.shapes, batched, size
        self.steps: list[dict[str, Any]] = []

    def rewrite(self, step: dict[str, Any]) -> None:
        name, op = step["name"], step["op"]
        operands = {key: step[key] for key in _OPERANDS if isinstance(step.get(key), str)}
        if self._batched.isdisjoint(step["x"] if op == "concatenate" else operands.values()):
            self.steps.append(step)
            return
        self._batched |= {name, f"{name}.indices"}
        if op == "matmul":
            self._multiply(step)
            return
        step, rank = (
            step | {key: _shifted(step[key]) for key in _AXES if key in step},
            self._rank(name),
        )
        if op == "concatenate":
            step["x"] = [self.spread(each) for each in step["x"]]
        elif op == "set_value":
            window = rank - len(step.get("decrease_axes", ())) + len(step.get("none_axes", ()))
            step |= {"x": self.spread(step["x"]), "value": self._aligned(step["value"], window)}
        elif op == "broadcast_to" or any(key in step for key in _BROADCASTING):
            step |= {key: self._aligned(each, rank) for key, each in operands.items()}
        if op == "transpose":
            step["axes"] = [0, *step["axes"]]
        if "shape" in step:
            step["shape"] = [self._size, *step["shape"]]
        self.steps.append(step)

    def spread(self, name: str) -> str:
        """With the batch's axis, whether or not it varies along it."""
        return name if name in self._batched else self._add("broadcast_to", name, self._shape(name))

    def _multiply(self, step: dict[str, Any]) -> None:
        """A vector becomes a matrix, or its batch would be taken for rows or columns."""
        x, y = self._shape(step["x"]), self._shape(step["y"])
        shapes = {"x": x if len(x) > 1 else (1, *x), "y": y if len(y) > 1 else (*y, 1)}
        rank, operands = max(map(len, shapes.values())), {}
        for key, shape in shapes.items():
            padded = (1,) * (rank - len(shape)) + shape
            is_batched = step[key] in self._batched
            operands[key] = self._add(
                "reshape", step[key], padded if is_batched else shape, is_batched
            )
        self.steps.append({"name": f"{step['name']} stacked", "op": "matmul", **operands})
        whole = [self._size, *self._shape(step["name"])]
        reshaped = {
            "name": step["name"],
            "op": "reshape",
            "x": self.steps[-1]["name"],
            "shape": whole,
        }
        self.steps.append(reshaped)

    def _aligned(self, operand: Any, rank: int) -> Any:
        """Padded to that rank behind the batch's axis, so that it still broadcasts as it did."""
        if operand not in self._batched or self._rank(operand) == rank:
            return operand
        shape = self._shape(operand)
        return self._add("reshape", operand, ((1,) * rank + shape)[len(shape) :])

    def _add(self, op: str, x: str, shape: Shape, is_batched: bool = True) -> str:
        name, whole = f"batched{len(self.steps)}", [self._size] * is_batched + list(shape)
        self.steps.append({"name": name, "op": op, "x": x, "shape": whole})
        return name

    def _shape(self, name: str) -> Shape:
        return self._shapes[name]

    def _rank(self, name: str) -> int:
        return len(self._shape(name))


def _shifted(axes: Any) -> Any:
    return axes + 1 if isinstance(axes, int) else [axis + 1 for axis in axes]
