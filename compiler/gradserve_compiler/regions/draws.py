"""Has random numbers made in the shape that was asked for, so that their rows can be followed.

For the fixed kernels' sake, a long draw is made as a matrix and then reshaped.
"""

from collections.abc import Sequence

from gradserve_compiler.regions.admitting import is_pointwise
from gradserve_core.dtypes import Shape
from gradserve_core.ir import Equation, Program, Value, closed, evaluate
from gradserve_core.primitives.elementwise_random import random_normal, random_uniform
from gradserve_core.primitives.shape import RESHAPE, reshape

# Rounding a draw to its dtype takes at most this many steps.
MOST_STEPS = 4


def draw_in_shape(program: Program) -> Program:
    def visit(equation: Equation, operands: list[Value]) -> Sequence[Value]:
        primitive, params = equation.primitive, equation.params
        if primitive.has_body:
            params = {**params, "body": draw_in_shape(params["body"])}
        elif primitive is RESHAPE and (found := _redrawn(operands[0], params["shape"], MOST_STEPS)):
            return [found]
        return primitive.bind(operands, params)

    return closed(lambda *arguments: evaluate(program, arguments, visit), program.inputs)


def _redrawn(x: Value, shape: Shape, steps: int) -> Value | None:
    """It is None unless x is a draw, or follows from one by steps with single numbers."""
    if not (made := x.equation) or steps < 0 or not is_pointwise(made):
        return None
    primitive, operands, params = made[:3]
    if len(varying := [each for each in operands if each.size > 1]) != 1:
        return None
    is_draw = primitive in (random_normal, random_uniform)
    new = reshape(varying[0], shape) if is_draw else _redrawn(varying[0], shape, steps - 1)
    return new and primitive(*[new if x.size > 1 else reshape(x, ()) for x in operands], **params)
