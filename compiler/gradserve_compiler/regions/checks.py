"""Turns each check of indices into arithmetic, so that a program need not wait for its verdict.

Bad indices are clamped, and the program gives the greatest of them as one more output.
"""

from collections.abc import Sequence
from typing import NamedTuple

from gradserve_compiler.transforms.scan import SCAN, Values, loop, parts
from gradserve_core.dtypes import Shape
from gradserve_core.ir import Equation, Program, Value, closed, constant, evaluate
from gradserve_core.primitives.elementwise import convert, less, maximum, minimum, select
from gradserve_core.primitives.gather import CHECKED_INDICES
from gradserve_core.primitives.index import INDEX, concatenate
from gradserve_core.primitives.reduce import MAX
from gradserve_core.primitives.shape import reshape
from gradserve_kernels.index.check import Bounds
from gradserve_kernels.index.verdict import NO_FAULT

# Further checks, as in an unrolled loop, share a verdict with others like them and name no step.
MOST_NAMED = 16


class Check(NamedTuple):
    """`origin` numbers the request's step, or is -1."""

    bounds: Bounds
    shape: Shape
    origin: int


def defer_checks(program: Program) -> tuple[Program, list[Check]]:
    """If there are any checks, the last output has a bad index or NO_FAULT for each."""
    faults: dict[Check, Value] = {}

    def function(*arguments: Value) -> Values:
        outputs = _without_checks(program, arguments, faults)
        worst = [MAX(reshape(x, (x.size,)), axes=(0,), ties="split") for x in faults.values()]
        return [*outputs, concatenate(worst, 0)] if worst else outputs

    return closed(function, program.inputs), list(faults)


def _without_checks(
    program: Program, arguments: Sequence[Value], faults: dict[Check, Value]
) -> Values:
    def record(check: Check, bad: Value) -> None:
        if check not in faults and len(faults) >= MOST_NAMED:
            check = check._replace(origin=-1)
        faults[check] = maximum(faults[check], bad) if check in faults else bad

    def visit(equation: Equation, operands: Values) -> Sequence[Value]:
        if equation.primitive is SCAN:
            results, found = _scan(operands, **equation.params)
            for each in found.items():
                record(*each)
            return results
        if equation.primitive is not CHECKED_INDICES:
            return equation.primitive.bind(operands, equation.params)
        bounds, x = Bounds(**equation.params), convert(operands[0], INDEX)
        if not (x.size and bounds.length):
            return CHECKED_INDICES.bind(operands, equation.params)
        is_bad = less(x, bounds.least) | less(bounds.length - 1, x)
        bad = select(is_bad, maximum(x, NO_FAULT + 1), NO_FAULT)
        record(Check(bounds, x.shape, equation.origin), bad)
        counted = select(less(x, 0), x + bounds.length, x) if bounds.wraps else x
        return [minimum(maximum(counted, 0), bounds.length - 1)]

    return evaluate(program, arguments, visit)


def _scan(
    operands: Values, body: Program, carries: int, rows: int, count: int, reverse: bool
) -> tuple[Values, dict[Check, Value]]:
    """Each check in the body becomes a carry, which has the worst index so far at each place."""
    faults: dict[Check, Value] = {}
    changed = closed(lambda *x: [*_without_checks(body, x, faults), *faults.values()], body.inputs)
    first, tables, shared = parts(operands, carries, rows)

    def turn(carried: Values, row: Values) -> tuple[Values, Values]:
        found = evaluate(changed, [*carried[:carries], *row, *shared])
        own, stacked, bad = parts(found, carries, len(body.outputs) - carries)
        return own + list(map(maximum, carried[carries:], bad)), stacked

    starts = [constant(check.shape, INDEX, NO_FAULT) for check in faults]
    last, stacked = loop(turn, first + starts, tables, count, reverse)
    return last[:carries] + stacked, dict(zip(faults, last[carries:], strict=True))
