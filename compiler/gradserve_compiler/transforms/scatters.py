"""Joins the scatters of a sum into one, so that many small look-ups do not each cost a table.

The gradient of a loop over `table[index[t]]` is such a sum, with a term for each turn.
`join_scatters` is for an unrolled loop, and `defer_scatters` is for a scan.
"""

from collections import Counter, defaultdict
from collections.abc import Sequence

import numpy as np

from gradserve_compiler.transforms.scan import SCAN
from gradserve_core.dtypes import Shape
from gradserve_core.ir import Equation, Program, Value, closed, evaluate
from gradserve_core.primitives.elementwise import CONVERT, add, convert
from gradserve_core.primitives.gather import SCATTER_ADD
from gradserve_core.primitives.index import concatenate
from gradserve_core.primitives.shape import RESHAPE, moveaxis, reshape


def join_scatters(program: Program) -> Program:
    if sum(map(_is_small_scatter, program.equations)) < 2:
        return program
    uses = _uses(program)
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


def defer_scatters(program: Program) -> Program:
    """Where a carry only sums scatters, the loop stacks their operands and one scatter follows."""
    if not any(equation.primitive is SCAN for equation in program.equations):
        return program

    def visit(equation: Equation, operands: list[Value]) -> Sequence[Value]:
        if equation.primitive is not SCAN:
            return equation.primitive.bind(operands, equation.params)
        body, count = defer_scatters(equation.params["body"]), equation.params["count"]
        uses, outputs, deferred = _uses(body), list(body.outputs), list[tuple[int, Equation]]()
        for place in range(equation.params["carries"]):
            before, after = body.inputs[place], body.outputs[place]
            scatters = _added_scatters(before, after, uses)
            # The stacked values may take no more memory than the table that they go into.
            if 0 < count * sum(each.operands[0].size for each in scatters) <= before.size:
                deferred += [(place, each) for each in scatters]
                outputs[place] = before
                outputs += [x for each in scatters for x in each.operands]
        changed = Program(body.inputs, body.equations, tuple(outputs))
        body = closed(lambda *arguments: evaluate(changed, arguments), body.inputs)
        found = list(SCAN.bind(operands, {**equation.params, "body": body}))
        stacked = iter(found[len(equation.results) :])
        # Those carries now only pass their first value on, so `prune_loops` will remove them.
        for place, _ in deferred:
            found[place] = operands[place]
        for place, scatter in deferred:
            total, (outer, batch, rows, inner) = found[place], scatter.results[0].shape
            values, indices = moveaxis(next(stacked), 0, 2), moveaxis(next(stacked), 0, 1)
            indices = reshape(indices, (batch, indices.size // batch))
            values = reshape(convert(values, total.dtype), (outer, *indices.shape, inner))
            table = SCATTER_ADD(values, indices, rows=rows, is_unique=False)
            found[place] = total + reshape(table, total.shape)
        return found[: len(equation.results)]

    return closed(lambda *arguments: evaluate(program, arguments, visit), program.inputs)


def _added_scatters(before: Value, after: Value, uses: Counter[Value]) -> list[Equation]:
    """The scatters whose sum with `before` is `after`, if nothing else uses a part of that sum."""
    pending, scatters, has_before = [after], [], False
    while pending:
        made = (term := pending.pop()).equation
        if uses[term] != 1:
            return []
        if term is before:
            has_before = True
        elif made and made.primitive is SCATTER_ADD:
            scatters.append(made)
        elif made and (_is_link(made) or _widens(made)):
            pending += made.operands
        else:
            return []
    return scatters if has_before else []


def _widens(equation: Equation) -> bool:
    (x, *_), (result, *_) = equation.operands, equation.results
    return equation.primitive is CONVERT and np.can_cast(x.dtype, result.dtype)


def _uses(program: Program) -> Counter[Value]:
    return Counter([*program.outputs, *(x for each in program.equations for x in each.operands)])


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
