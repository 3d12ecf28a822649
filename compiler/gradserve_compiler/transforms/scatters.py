"""Joins the scatters of a sum into one, so that many small look-ups do not each cost a table.

The gradient of a loop over `table[index[t]]` is such a sum, with a term for each turn.
"""

from collections import Counter, defaultdict
from collections.abc import Sequence

from gradserve_core.dtypes import Shape
from gradserve_core.ir import Equation, Program, Value, closed, evaluate
from gradserve_core.primitives.elementwise import add
from gradserve_core.primitives.gather import SCATTER_ADD
from gradserve_core.primitives.index import concatenate
from gradserve_core.primitives.shape import RESHAPE, reshape


def join_scatters(program: Program) -> Program:
    if sum(map(_is_small_scatter, program.equations)) < 2:
        return program
    uses = Counter([*program.outputs, *(x for each in program.equations for x in each.operands)])
    # A sum takes in the sums and reshapes that nothing else uses.
    links = {each.results[0]: each for each in program.equations if _is_link(each)}
    inner = {x for each in links.values() for x in each.operands if x in links and uses[x] == 1}
    rebuilt: dict[Value, list[Value]] = {}

    def visit(equation: Equation, operands: list[Value]) -> Sequence[Value]:
        if (result := equation.results[0]) in links:
            rebuilt[result] = operands
            if result not in inner and (joined := _joined(terms_of(result), result.shape)):
                return [joined]
        return equation.primitive.bind(operands, equation.params)

    def terms_of(root: Value) -> list[Value]:
        # A loop, since recursion would overflow the stack on a long sum.
        pending, terms = [root], []
        while pending:
            link = pending.pop()
            for old, new in zip(links[link].operands, rebuilt.pop(link), strict=True):
                if old in inner:
                    pending.append(old)
                else:
                    terms.append(new)
        return terms

    return closed(lambda *arguments: evaluate(program, arguments, visit), program.inputs)


def _is_small_scatter(equation: Equation) -> bool:
    """Joining keeps a scatter's values until the sum is due, which pays only if they are few."""
    is_scatter = equation.primitive is SCATTER_ADD
    return is_scatter and equation.operands[0].size <= equation.results[0].size


def _is_link(equation: Equation) -> bool:
    is_sum = equation.primitive is add and equation.operands[0].shape == equation.operands[1].shape
    return is_sum or equation.primitive is RESHAPE


def _joined(terms: Sequence[Value], shape: Shape) -> Value | None:
    """The terms' sum. It is None if no two of them are scatters into tables of one shape."""
    others, tables = [], defaultdict[Shape, list[Equation]](list)
    for term in terms:
        if term.equation and _is_small_scatter(term.equation):
            tables[term.shape].append(term.equation)
        else:
            others.append(term)
    if len(terms) == len(others) + len(tables):
        return None
    for (_, _, rows, _), scatters in tables.items():
        values, indices = zip(*(each.operands for each in scatters), strict=True)
        joined = concatenate(values, 2), concatenate(indices, 1)
        others.append(SCATTER_ADD(*joined, rows=rows, is_unique=False))
    first, *rest = (reshape(each, shape) for each in others)
    return sum(rest, first)
