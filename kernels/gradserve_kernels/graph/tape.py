"""Checks a request's steps one by one, and then carries gradients back through them."""

import difflib
import inspect
import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from gradserve_core.checks import check_result_shape, wrong
from gradserve_core.dtypes import MASK, MAX_RANK, NAMES, TensorType, promote
from gradserve_core.errors import GradserveError, InvalidArgumentError, TooLargeError, quote
from gradserve_core.operands import NON_FINITE
from gradserve_kernels.graph.nodes import Input, Node, Number, broadcast, cast, full, reshape
from gradserve_kernels.graph.steps import STEPS
from gradserve_kernels.graph.steps.folds import total
from gradserve_kernels.graph.steps.rules import Pullback
from gradserve_kernels.linalg.matmul import FUSED_PER_UNIT
from gradserve_kernels.runtime.job import Culprit

LONGEST_NAME = 200
MOST_JOINED = 1024
# No memory holds more, and a fused step that needs none would run for hours.
MOST_ELEMENTS = 2**40
_PARAMETERS = {op: inspect.signature(step).parameters for op, step in STEPS.items()}


class Tape:
    def __init__(self, inputs: Mapping[str, TensorType]) -> None:
        self._inputs = inputs
        self._values: dict[str, Node] = {}
        # For each step, the names that it read, each with the way from its gradient to theirs.
        self._pullbacks: dict[str, list[tuple[str, Pullback]]] = {}
        # For each step, its op and the names that it read, in the request's order.
        self._steps: dict[str, tuple[str, list[str]]] = {}
        for name, outline in inputs.items():
            self._define("inputs", name, Input(*outline, (), f"inputs.{name}"))

    def record(self, steps: object) -> None:
        if not isinstance(steps, list):
            raise wrong("steps", "a list", steps)
        for number, step in enumerate(steps):
            place = f"steps[{number}]"
            if not isinstance(step, dict):
                raise wrong(place, 'a map such as {"name": "y", "op": "exp", "x": "a"}', step)
            try:
                self._record(dict(step))
            except GradserveError as error:
                detail = f"step {quote(step.get('name'))}, {place}: {error.detail}"
                raise type(error)(detail, ".".join(filter(None, [place, error.field]))) from error

    def output(self, name: object) -> Node:
        node = self._named("output", name)
        if node.dtype == MASK:
            detail = f"output {quote(name)} is a mask, which cannot leave the graph; use astype"
            raise InvalidArgumentError(detail, "output")
        return node

    def gradients(self, output: str, wrt: Any, out_grad: TensorType | None) -> dict[str, Node]:
        wanted = self._check_wrt([wrt] if isinstance(wrt, str) else wrt)
        check_result_shape("out_grad", out_grad, self._values[output].shape)
        grads = {output: self._seed(output, out_grad)} if wanted else {}
        varying = set(wanted)
        for name, pullbacks in self._pullbacks.items():
            if _is_continuous(self._values[name]) and any(n in varying for n, _ in pullbacks):
                varying.add(name)
        for name, pullbacks in reversed(self._pullbacks.items()):
            for operand, pull in pullbacks if name in grads and name in varying else ():
                if operand in varying:
                    grad = _fitted(pull(grads[name]), self._values[operand])
                    grads[operand] = grads[operand] + grad if operand in grads else grad
        return {name: grads.get(name) or full(*self._inputs[name], 0) for name in wanted}

    def heaviest_step(self, output: str) -> Culprit | None:
        """Of equally heavy steps the first is named, since that is where a broadcast blew up."""
        needed, heaviest, most = {output}, None, 0
        for number, (name, (op, reads)) in reversed(list(enumerate(self._steps.items()))):
            if name in needed or f"{name}.indices" in needed:
                needed.update(reads)
                shapes, out = [self._values[each].shape for each in reads], self._values[name]
                size = max(map(math.prod, [out.shape, *shapes]))
                size += out.size * shapes[0][-1] // FUSED_PER_UNIT if op == "matmul" else 0
                if size >= most:
                    most, heaviest = size, (number, name, op, shapes[:3], out.shape)
        if heaviest is None:
            return None
        number, name, op, shapes, shape = heaviest
        of = " and ".join(str(list(each)) for each in shapes) or "numbers"
        words = f"step, {quote(name)}, is the {op} of {of}, with shape {list(shape)}"
        return Culprit(f"steps[{number}]", words)

    def _record(self, arguments: dict[Any, Any]) -> None:
        name, op = arguments.pop("name", None), arguments.pop("op", None)
        if not isinstance(op, str) or op not in STEPS:
            raise InvalidArgumentError(f"there is no op {quote(op)}; {_hint(op, STEPS)}", "op")
        parameters, sources = _PARAMETERS[op], {}
        for key in arguments.keys() - parameters:
            detail = f"{op} has no argument {quote(key)}; {_hint(key, parameters)}"
            raise InvalidArgumentError(detail, str(key)[:80])
        for key, parameter in parameters.items():
            if (value := arguments.get(key)) is None:
                if parameter.default is parameter.empty:
                    raise InvalidArgumentError(f"{key} is required", key)
            elif parameter.annotation in (Node, Node | None):
                arguments[key], sources[key] = self._operand(key, value), value
            elif parameter.annotation == Sequence[Node]:
                if not (isinstance(value, list) and 0 < len(value) <= MOST_JOINED):
                    raise wrong(key, f"a list of 1 to {MOST_JOINED:,} names", value)
                arguments[key] = [self._operand(key, each) for each in value]
                sources |= {f"{key}[{number}]": each for number, each in enumerate(value)}
        result = STEPS[op](**arguments)
        if len(result.value.shape) > MAX_RANK:
            raise InvalidArgumentError(f"its result would have more than {MAX_RANK} axes")
        if math.prod(filter(None, result.value.shape)) > MOST_ELEMENTS:
            raise TooLargeError(f"its result would have shape {list(result.value.shape)}")
        self._define("name", name, result.value)
        self._pullbacks[name] = [
            (sources[key], pull) for key, pull in result.pullbacks.items() if key in sources
        ]
        self._steps[name] = op, [each for each in sources.values() if each in self._values]
        if result.indices:
            self._define("name", f"{name}.indices", result.indices)

    def _define(self, field: str, name: object, node: Node) -> None:
        if not isinstance(name, str) or not 0 < len(name) <= LONGEST_NAME:
            detail = f"a name must be text of 1 to {LONGEST_NAME} characters, not {quote(name)}"
            raise InvalidArgumentError(detail, field)
        if name in self._values:
            raise InvalidArgumentError(f"the name {quote(name)} is taken", field)
        # What a step gives has a dtype of its own, even if it is only a number passed on.
        self._values[name] = broadcast(node, node.shape)

    def _operand(self, field: str, value: Any) -> Node:
        if isinstance(value, str):
            if value in self._values or value not in NON_FINITE:
                return self._named(field, value)
            value = NON_FINITE[value]
        if not isinstance(value, int | float):
            raise wrong(field, "an earlier name or a number", value)
        if isinstance(value, int) and value > np.iinfo(np.int64).max:
            value = float(value)
        return Number((), promote(value), (), value)

    def _named(self, field: str, name: object) -> Node:
        if not isinstance(name, str) or name not in self._values:
            detail = f"{field} is {quote(name)}, which names no input or earlier step"
            raise InvalidArgumentError(f"{detail}; {_hint(name, self._values)}", field)
        return self._values[name]

    def _check_wrt(self, wrt: object) -> list[str]:
        if not isinstance(wrt, list):
            raise wrong("wrt", "a list of inputs' names", wrt)
        for name in wrt:
            if not isinstance(name, str) or name not in self._inputs:
                detail = f"wrt has {quote(name)}, which is no input; {_hint(name, self._inputs)}"
                raise InvalidArgumentError(detail, "wrt")
            if not _is_continuous(node := self._values[name]):
                detail = f"wrt has {quote(name)}, which is {NAMES[node.dtype]} and has no gradient"
                raise InvalidArgumentError(detail, "wrt")
        return list(dict.fromkeys(wrt))

    def _seed(self, output: str, out_grad: TensorType | None) -> Node:
        out = self._values[output]
        if not _is_continuous(out):
            detail = f"output {quote(output)} is {NAMES[out.dtype]} and has no gradient"
            raise InvalidArgumentError(detail, "output")
        if out_grad is None and out.shape:
            detail = f"out_grad is required, since the output has shape {list(out.shape)}"
            raise InvalidArgumentError(detail, "out_grad")
        if out_grad is None:
            return full((), out.dtype, 1)
        if out_grad.dtype.kind == "c" and out.dtype.kind != "c":
            raise InvalidArgumentError("out_grad is complex, but the output is real", "out_grad")
        return cast(Input(*out_grad, (), "out_grad"), out.dtype)


def _is_continuous(node: Node) -> bool:
    return node.dtype.kind not in "bi"


def _fitted(grad: Node, operand: Node) -> Node:
    """Undoes the broadcasting and the promotion that the operand went through."""
    shape = (1,) * (len(grad.shape) - len(operand.shape)) + operand.shape
    axes = [axis for axis, size in enumerate(grad.shape) if size != shape[axis]]
    return cast(reshape(total(grad, axes), operand.shape), operand.dtype)


def _hint(given: object, choices: Mapping[str, object]) -> str:
    if close := difflib.get_close_matches(str(given)[:80], choices, 1, 0.8):
        return f"did you mean {quote(close[0])}?"
    listed = ", ".join(choices) or "none"
    return f"there are {listed if len(listed) < 500 else listed[:500] + '...'}"
