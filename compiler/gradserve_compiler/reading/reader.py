"""Checks a request's steps one by one, and adds their equations to the program being built."""

import difflib
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

from gradserve_compiler.reading.literals import Literals
from gradserve_compiler.reading.signatures import KINDS, PARAMETERS, STEPS
from gradserve_compiler.reading.transformations import Function
from gradserve_core.checks import LONGEST_NAME, wrong
from gradserve_core.dtypes import Shape
from gradserve_core.errors import GradserveError, InvalidArgumentError, quote
from gradserve_core.ir import Value
from gradserve_core.ir.builder import check_size
from gradserve_core.ir.program import active_builder
from gradserve_core.operands import NON_FINITE
from gradserve_core.steps.operands import Number, in_dtype

_FUNCTION_LAYOUT = 'a map such as {"inputs": ["w"], "steps": [...], "outputs": ["loss"]}'


class Origin(NamedTuple):
    """A step, as an error describes it."""

    field: str
    name: str
    op: str
    operand_shapes: Sequence[Shape]
    shape: Shape


class Reader:
    """A function's steps see the names around them. Their own names end with the function."""

    def __init__(self, inputs: Mapping[str, Value], literals: Literals) -> None:
        self._literals = literals
        self._values: dict[str, Value] = {}
        self._path: list[str] = []
        # By the number that a step's equations have as their origin.
        self.origins: dict[int, Origin] = {}
        self._count = 0
        for name, value in inputs.items():
            self._define("inputs", name, value)

    def read(self, steps: object) -> None:
        if not isinstance(steps, list):
            raise wrong("steps", "a list", steps)
        for number, step in enumerate(steps):
            place = f"steps[{number}]"
            if not isinstance(step, dict):
                raise wrong(place, 'a map such as {"name": "y", "op": "exp", "x": "a"}', step)
            with self._inside(place, f"step {quote(step.get('name'))}, {place}: "):
                self._read_step(dict(step))

    def named(self, field: str, name: object) -> Value:
        if not isinstance(name, str) or name not in self._values:
            detail = f"{field} is {quote(name)}, which names no input or earlier step"
            raise InvalidArgumentError(f"{detail}; {hint(name, self._values)}", field)
        return self._values[name]

    @contextmanager
    def _inside(self, place: str, prefix: str) -> Iterator[None]:
        """Errors get the place put in front of their field."""
        self._path.append(place)
        try:
            yield
        except GradserveError as error:
            field = ".".join(filter(None, [place, error.field]))
            raise type(error)(prefix + error.detail, field) from error
        self._path.pop()

    def _read_step(self, given: dict[Any, Any]) -> None:
        name, op = given.pop("name", None), given.pop("op", None)
        if not isinstance(op, str) or op not in STEPS:
            raise InvalidArgumentError(f"there is no op {quote(op)}; {hint(op, STEPS)}", "op")
        arguments, builder = self._arguments(op, given), active_builder.get()
        outer, origin = builder.origin, self._count
        builder.origin, self._count = origin, origin + 1
        results = _named_results(STEPS[op](**arguments))
        builder.origin = outer
        self._define("name", name, results[""])
        for suffix in results.keys() - {""}:
            self._define("name", name + suffix, results[suffix], len(suffix))
        listed = [
            x for each in arguments.values() for x in (each if type(each) is list else [each])
        ]
        shapes = [x.shape for x in listed if isinstance(x, Value) and not isinstance(x, Number)]
        self.origins[origin] = Origin(".".join(self._path), name, op, shapes[:3], results[""].shape)

    def _arguments(self, op: str, given: dict[Any, Any]) -> dict[str, Any]:
        parameters = PARAMETERS[op]
        for key in given.keys() - parameters:
            detail = f"{op} has no argument {quote(key)}; {hint(key, parameters)}"
            raise InvalidArgumentError(detail, str(key)[:80])
        for key, kind in KINDS[op].items():
            if (value := given.get(key)) is None:
                if parameters[key].default is parameters[key].empty:
                    raise InvalidArgumentError(f"{key} is required", key)
                if kind == "operands":
                    given.pop(key, None)
            elif kind == "operand":
                given[key] = self._operand(key, value, self._literals.slot_of(op, value))
            elif kind == "operands":
                if not isinstance(value, list) or not (value or parameters[key].default == ()):
                    raise wrong(key, "a list of one name or more", value)
                given[key] = [self._operand(key, each, None) for each in value]
            elif kind == "function":
                given[key] = self._function(value)
        return given

    def _function(self, given: object) -> Function:
        if not isinstance(given, dict) or given.keys() != {"inputs", "steps", "outputs"}:
            raise wrong("function", _FUNCTION_LAYOUT, given)
        for key in ("inputs", "outputs"):
            if not isinstance(given[key], list) or not (given[key] or key == "inputs"):
                raise wrong(f"function.{key}", "a list of one name or more", given[key])

        def function(*x: Value) -> list[Value]:
            if len(x) != len(given["inputs"]):
                detail = (
                    f"x has {len(x)} entries, but the function has {len(given['inputs'])} inputs"
                )
                raise InvalidArgumentError(detail, "x")
            outer_names = len(self._values)
            with self._inside("function", ""):
                for name, value in zip(given["inputs"], x, strict=True):
                    self._define("inputs", name, value)
                self.read(given["steps"])
                outputs = [self.named("outputs", name) for name in given["outputs"]]
            while len(self._values) > outer_names:
                self._values.popitem()
            return outputs

        return function

    def _define(self, field: str, name: object, value: Value, suffix_length: int = 0) -> None:
        if not isinstance(name, str) or not 0 < len(name) <= LONGEST_NAME + suffix_length:
            detail = f"a name must be text of 1 to {LONGEST_NAME} characters, not {quote(name)}"
            raise InvalidArgumentError(detail, field)
        if name in self._values:
            raise InvalidArgumentError(f"the name {quote(name)} is taken", field)
        if field == "name":
            check_size(value)
        # What a step gives has a dtype of its own, even if it is only a number passed on.
        self._values[name] = in_dtype(value, value.dtype)

    def _operand(self, field: str, value: Any, slot: int | None) -> Value:
        if isinstance(value, str):
            if value in self._values or value not in NON_FINITE:
                return self.named(field, value)
            value = NON_FINITE[value]
        if not isinstance(value, int | float):
            raise wrong(field, "an earlier name or a number", value)
        return Number(float(value) if value >= 2**63 else value, slot)


def _named_results(result: Any) -> dict[str, Value]:
    """By what follows the step's name. The first result also goes by that name alone."""
    if isinstance(result, Value):
        return {"": result}
    if isinstance(result, list):
        return {"": result[0]} | {f".{number}": each for number, each in enumerate(result)}
    return {"": result[0]} | {f".{field}": getattr(result, field) for field in result._fields[1:]}


def hint(given: object, choices: Collection[str]) -> str:
    if close := difflib.get_close_matches(str(given)[:80], choices, 1, 0.8):
        return f"did you mean {quote(close[0])}?"
    listed = ", ".join(choices) or "none"
    return f"there are {listed if len(listed) < 600 else listed[:600] + '...'}"
