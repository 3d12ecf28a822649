"""Builds programs by running Python functions on values, and runs programs into other programs."""

import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, TypeAlias, cast

from gradserve_core.dtypes import MAX_RANK, Tensor
from gradserve_core.errors import InvalidArgumentError, TooLargeError
from gradserve_core.ir.program import (
    Constant,
    Equation,
    Primitive,
    Program,
    Value,
    active_builder,
)

Function: TypeAlias = Callable[..., Sequence[Value]]

# No memory holds more, and a fused step that needs none would run for hours.
MOST_ELEMENTS = 2**40
# Each pass builds the program anew. Between them they may build this many times the largest one.
PASSES = 5


@dataclass
class _Budget:
    most: float
    used: int = 0


class Builder:
    """Collects equations. One that equals an earlier one is not added again."""

    def __init__(self, budget: _Budget, origin: int, depth: int) -> None:
        self.budget, self.origin, self.depth = budget, origin, depth
        self._equations: dict[object, Equation] = {}

    def add(
        self, primitive: Primitive, operands: tuple[Value, ...], params: Mapping[str, Any]
    ) -> tuple[Value, ...]:
        if primitive.simplify and (simpler := primitive.simplify(*operands, **params)):
            return (simpler,)
        key = (primitive, operands, *params.items())
        if found := self._equations.get(key):
            return found.results
        self.budget.used += 1
        self.check_room(0)
        types = primitive.type_rule(*operands, **params)
        results = tuple(Value(*each) for each in (types if primitive.has_body else [types]))
        equation = self._equations[key] = Equation(
            primitive, operands, params, results, self.origin
        )
        for result in results:
            check_size(result)
            result.equation = equation
        return results

    def finish(self, inputs: list[Value], outputs: Sequence[Value]) -> tuple[Program, list[Value]]:
        """Leaves out what the outputs do not need. Values from outside become further inputs."""
        needed, equations = dict.fromkeys(outputs), []
        for equation in reversed(self._equations.values()):
            if any(result in needed for result in equation.results):
                equations.append(equation)
                needed.update(dict.fromkeys(equation.operands))
        own = {*inputs, *(result for equation in equations for result in equation.results)}
        captured = [each for each in needed if not (each in own or isinstance(each, Constant))]
        return Program((*inputs, *captured), tuple(equations[::-1]), tuple(outputs)), captured

    def check_room(self, more: int) -> None:
        budget = self.budget
        if len(self._equations) >= budget.most or budget.used + more > PASSES * budget.most:
            detail = "the program is too long once it is differentiated"
            advice = "write a long loop with functions.scan, nest fewer derivatives"
            raise TooLargeError(f"{detail}; {advice}, or raise --max-steps")


def check_room(equations: int) -> None:
    """Raises now if that many more would pass the limit, here and in each enclosing function."""
    builder = cast(Builder, active_builder.get())
    builder.check_room(equations * builder.depth)


def check_size(value: Value) -> None:
    if len(value.shape) > MAX_RANK:
        raise InvalidArgumentError(f"its result would have more than {MAX_RANK} axes")
    if value.shape and math.prod(filter(None, value.shape)) > MOST_ELEMENTS:
        raise TooLargeError(f"its result would have shape {list(value.shape)}")


@contextmanager
def building(most_equations: float = math.inf) -> Iterator[None]:
    """The block in which primitives may be called. No program in it may have more equations."""
    token = active_builder.set(Builder(_Budget(most_equations), -1, 0))
    try:
        yield
    finally:
        active_builder.reset(token)


def trace(function: Function, types: Iterable[Tensor]) -> tuple[Program, list[Value]]:
    """The program of `function(*values)`, and the values that it closes over.

    Those are the program's last inputs, so pass them after the others.
    """
    outer = cast(Builder, active_builder.get())
    inputs = [Value(each.shape, each.dtype) for each in types]
    token = active_builder.set(builder := Builder(outer.budget, outer.origin, outer.depth + 1))
    try:
        return builder.finish(inputs, function(*inputs))
    finally:
        active_builder.reset(token)


def closed(function: Function, types: Iterable[Tensor]) -> Program:
    """The program of a function that closes over no value."""
    program, captured = trace(function, types)
    assert not captured
    return program


def equations_of(equations: Iterable[Equation]) -> Iterator[Equation]:
    """While an equation is being handled, new equations get its origin."""
    builder = active_builder.get()
    before = builder.origin
    for equation in equations:
        builder.origin = equation.origin
        yield equation
    builder.origin = before


def _bind(equation: Equation, operands: list[Value]) -> Sequence[Value]:
    return equation.primitive.bind(operands, equation.params)


def evaluate(
    program: Program,
    arguments: Sequence[Value],
    visit: Callable[[Equation, list[Value]], Sequence[Value]] = _bind,
) -> list[Value]:
    """Adds the program's equations to the one being built, or what `visit` makes of each."""
    values = dict(zip(program.inputs, arguments, strict=True))
    for equation in equations_of(program.equations):
        results = visit(equation, [values.get(each, each) for each in equation.operands])
        values.update(zip(equation.results, results, strict=True))
    return [values.get(each, each) for each in program.outputs]
