"""The programs of the two kinds of request: a graph with its gradients, and a run."""

from collections.abc import Mapping, Sequence
from typing import Any

from gradserve_compiler.reading.literals import Literals
from gradserve_compiler.reading.reader import Origin, Reader, hint
from gradserve_compiler.reading.transformations import check_has_gradient
from gradserve_compiler.transforms.derivatives import pull_back
from gradserve_compiler.transforms.simplify import forward_writes
from gradserve_core.checks import check_result_shape, wrong
from gradserve_core.errors import InvalidArgumentError, quote
from gradserve_core.ir import Value, closed, constant, evaluate

INPUTS = "inputs."


class RequestReader:
    """Its `graph` and `run` take the request's tensors by their fields, and give its results."""

    def __init__(self, options: Mapping[str, Any], literals: Literals) -> None:
        self._options, self._literals = options, literals
        self.origins: Mapping[int, Origin] = {}

    def graph(self, tensors: Mapping[str, Value]) -> dict[str, Value]:
        inputs, output = _inputs(tensors), self._options["output"]

        def forward(*values: Value) -> list[Value]:
            return self._outputs(dict(zip(inputs, values, strict=True)), "output", [output])

        program = forward_writes(closed(forward, inputs.values()))
        wrt = _check_wrt(self._options["wrt"], inputs)
        (out,) = evaluate(program, list(inputs.values()))
        check_result_shape("out_grad", tensors.get("out_grad"), out.shape)
        results = {"out": out} if self._options["return_out"] else {}
        if not wrt:
            return results
        seed, varying = _seed(output, out, tensors.get("out_grad")), [n for n in inputs if n in wrt]
        found = pull_back(program, list(inputs.values()), [n in wrt for n in inputs], [seed])
        grads = dict(zip(varying, found, strict=True))
        return results | {f"grads.{name}": grads[name] for name in wrt}

    def run(self, tensors: Mapping[str, Value]) -> dict[str, Value]:
        outputs: Mapping[str, object] = self._options["outputs"]
        found = self._outputs(_inputs(tensors), "outputs", list(outputs.values()))
        return {f"outputs.{key}": value for key, value in zip(outputs, found, strict=True)}

    def _outputs(
        self, inputs: Mapping[str, Value], field: str, names: Sequence[object]
    ) -> list[Value]:
        reader = Reader(inputs, self._literals)
        reader.read(self._options["steps"])
        self.origins = reader.origins
        return [reader.named(field, name) for name in names]


def _inputs(tensors: Mapping[str, Value]) -> dict[str, Value]:
    return {field.removeprefix(INPUTS): x for field, x in tensors.items() if field != "out_grad"}


def _check_wrt(given: object, inputs: Mapping[str, Value]) -> dict[str, None]:
    if not isinstance(wrt := [given] if isinstance(given, str) else given, list):
        raise wrong("wrt", "a list of inputs' names", wrt)
    for name in wrt:
        if not isinstance(name, str) or name not in inputs:
            detail = f"wrt has {quote(name)}, which is no input; {hint(name, inputs)}"
            raise InvalidArgumentError(detail, "wrt")
        check_has_gradient("wrt", f"wrt has {quote(name)}, which", inputs[name])
    return dict.fromkeys(wrt)


def _seed(name: str, out: Value, out_grad: Value | None) -> Value:
    check_has_gradient("output", f"output {quote(name)}", out)
    if out_grad is None and out.shape:
        detail = f"out_grad is required, since the output has shape {list(out.shape)}"
        raise InvalidArgumentError(detail, "out_grad")
    if out_grad and out_grad.dtype.kind == "c" and out.dtype.kind != "c":
        raise InvalidArgumentError("out_grad is complex, but the output is real", "out_grad")
    return out_grad or constant((), out.dtype, 1)
