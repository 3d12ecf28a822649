"""Arranges a prepared program's random numbers to suit row kernels."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass

from gradserve_compiler.transforms.scan import Turn, Values, body_of, loop
from gradserve_compiler.transforms.transpose import linear_values
from gradserve_compiler.transforms.vmap import vmap
from gradserve_core.dtypes import Shape
from gradserve_core.ir import Equation, Program, Value, closed, evaluate
from gradserve_core.primitives.elementwise import CONVERT
from gradserve_core.primitives.elementwise_random import random_normal, random_uniform
from gradserve_core.primitives.elementwise_rules import Elementwise
from gradserve_core.primitives.shape import RESHAPE, reshape

# Rounding a draw to its dtype takes at most this many steps.
MOST_STEPS = 4
# Making a smaller draw anew costs too little to matter.
LEAST_DRAWN_FIRST = 4096


@dataclass
class Allowance:
    """The bytes that loops may draw ahead, and those that they have."""

    most: int
    used: int = 0


_allowance: ContextVar[Allowance | None] = ContextVar("allowance", default=None)


@contextmanager
def allowing_draws_first(size: int) -> Iterator[Allowance]:
    token = _allowance.set(allowance := Allowance(size))
    try:
        yield allowance
    finally:
        _allowance.reset(token)


def loop_with_draws_first(
    turn: Turn, first: Sequence[Value], tables: Sequence[Value], count: int, reverse: bool
) -> tuple[Values, Values]:
    """Like `loop`, but the draws of all turns become tables if there is an allowance for them.

    A gradient runs each turn four times, and reading a number is far cheaper than drawing it.
    """
    if not ((allowance := _allowance.get()) and count and tables):
        return loop(turn, first, tables, count, reverse)
    carries, (body, shared) = len(first), body_of(turn, first, tables)
    body = draw_in_shape(body)
    carried = linear_values(body, [place < carries for place in range(len(body.inputs))])
    draws = [x for x in _draws(body) if x not in carried and x.size >= LEAST_DRAWN_FIRST]
    size = count * sum(x.size * x.dtype.itemsize for x in draws)
    draws, size = (draws, size) if allowance.used + size <= allowance.most else ([], 0)
    allowance.used += size
    equations = tuple(each for each in body.equations if each.results[0] not in carried)
    drawing = Program(body.inputs[carries:], equations, tuple(draws))
    drawing = closed(lambda *x: evaluate(drawing, x), drawing.inputs)
    is_row = [True] * len(tables) + [False] * len(shared)
    drawn = evaluate(vmap(drawing, is_row, count), [*tables, *shared])
    equations = tuple(each for each in body.equations if each.results[0] not in draws)
    rest = Program((*body.inputs, *draws), equations, body.outputs)

    def with_draws(state: Values, row: Values) -> tuple[Values, Values]:
        found = evaluate(rest, [*state, *row[: len(tables)], *shared, *row[len(tables) :]])
        return found[:carries], found[carries:]

    return loop(with_draws, first, [*tables, *drawn], count, reverse)


def _draws(program: Program) -> Values:
    """Each is taken after its conversion, if it has one."""
    found: dict[Value, None] = {}
    for primitive, operands, _, results, _ in program.equations:
        if primitive in (random_normal, random_uniform):
            found[results[0]] = None
        elif primitive is CONVERT and operands[0] in found:
            del found[operands[0]]
            found[results[0]] = None
    return list(found)


def draw_in_shape(program: Program) -> Program:
    """Makes each draw in the shape that was asked for, so that its rows can be followed.

    For the fixed kernels' sake, a long draw is first written as a matrix that is then reshaped.
    """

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
    if (
        not (made := x.equation)
        or steps < 0
        or not (isinstance(made.primitive, Elementwise) or made.primitive is CONVERT)
    ):
        return None
    primitive, operands, params = made[:3]
    if len(varying := [each for each in operands if each.size > 1]) != 1:
        return None
    is_draw = primitive in (random_normal, random_uniform)
    new = reshape(varying[0], shape) if is_draw else _redrawn(varying[0], shape, steps - 1)
    return new and primitive(*[new if x.size > 1 else reshape(x, ()) for x in operands], **params)
