"""Forward-mode differentiation."""

import operator
from collections.abc import Sequence
from functools import reduce
from itertools import compress

from gradserve_core.dtypes import TensorType, has_gradient, tangent_dtype
from gradserve_core.ir import Equation, Program, Value, closed, constant, evaluate, is_known
from gradserve_core.primitives.elementwise import widened
from gradserve_core.primitives.shape import broadcast


def tangent_type(value: Value) -> TensorType:
    return TensorType(value.shape, tangent_dtype(value.dtype))


def jvp(program: Program, varies: Sequence[bool]) -> Program:
    """Takes the program's inputs and a tangent for each that varies. Gives its outputs' tangents.

    The result is linear in the tangents, so it can be transposed.
    """
    count, varying = len(program.inputs), list(compress(program.inputs, varies))

    def push_forward(*arguments: Value) -> list[Value]:
        tangents = dict(zip(varying, arguments[count:], strict=True))

        def visit(equation: Equation, operands: list[Value]) -> Sequence[Value]:
            results = equation.primitive.bind(operands, equation.params)
            given = [tangents.get(each) for each in equation.operands]
            if any(given) and any(has_gradient(each.dtype) for each in results):
                found = _tangents(equation, operands, given)
                for result, tangent in zip(equation.results, found, strict=True):
                    if tangent and not is_known(tangent, 0):
                        tangents[result] = broadcast(tangent, result.shape)
            return results

        evaluate(program, arguments[:count], visit)
        return [tangents.get(out) or constant(*tangent_type(out), 0) for out in program.outputs]

    return closed(push_forward, [*program.inputs, *map(tangent_type, varying)])


def _tangents(
    equation: Equation, operands: list[Value], tangents: list[Value | None]
) -> Sequence[Value | None]:
    primitive, params = equation.primitive, equation.params
    if primitive.has_body:
        assert primitive.jvp
        return list(primitive.jvp(tangents, equation.results, *operands, **params))
    # A 16-bit result may have been rounded to 0 or inf, so slopes work it out anew in float32.
    operands = [widened(each) for each in operands]
    if primitive.jvp:
        return [primitive.jvp(tangents, primitive(*operands, **params), *operands, **params)]
    terms = [
        primitive(*operands[:place], tangent, *operands[place + 1 :], **params)
        for place in primitive.linear
        if (tangent := tangents[place])
    ]
    others = [None if place in primitive.linear else each for place, each in enumerate(tangents)]
    if any(others):
        derivative = jvp(definition_of(equation, operands), list(map(bool, others)))
        terms += evaluate(derivative, [*operands, *filter(None, others)])
    return [reduce(operator.add, terms)]


def definition_of(equation: Equation, operands: Sequence[Value]) -> Program:
    definition = equation.primitive.definition
    assert definition, f"{equation.primitive} lacks a rule, a kernel or a definition"
    return closed(lambda *given: [definition(*given, **equation.params)], operands)
