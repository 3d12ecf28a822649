"""Takes out of each loop what no output needs, and what is the same in every turn."""

from collections.abc import Sequence
from functools import cache
from itertools import compress

from gradserve_compiler.transforms.scan import SCAN, Values, loop, parts
from gradserve_core.ir import Constant, Equation, Program, Value, closed, equations_of


def prune_loops(program: Program) -> Program:
    if not any(equation.primitive is SCAN for equation in program.equations):
        return program
    pruner, wanted = _Pruner(), (True,) * len(program.outputs)

    def function(*arguments: Value) -> Values:
        values = dict(zip(program.inputs, arguments, strict=True))
        pruner.compute(program, wanted, values)
        return [values.get(each, each) for each in program.outputs]

    return closed(function, program.inputs)


class _Pruner:
    def __init__(self) -> None:
        # Nested loops ask the same question many times.
        self._needed = cache(self._find_needed)

    def compute(
        self, program: Program, wanted: tuple[bool, ...], values: dict[Value, Value]
    ) -> None:
        """Adds to `values` all that the wanted outputs need, and that follows from those there."""
        needed = self._needed(program, wanted)
        for equation in equations_of(program.equations):
            primitive, operands, params, results, _ = equation
            if needed.isdisjoint(results) or not values.keys().isdisjoint(results):
                continue
            is_read, is_kept = self._live(equation, needed)
            if not all(x in values or isinstance(x, Constant) for x in compress(operands, is_read)):
                continue
            given = [values.get(each, each) for each in operands]
            if primitive is SCAN:
                found: Sequence[Value] = self._loop(given, is_read, is_kept, **params)
            else:
                found = primitive.bind(given, params)
            values.update(zip(compress(results, is_kept), found, strict=True))

    def _find_needed(self, program: Program, wanted: tuple[bool, ...]) -> set[Value]:
        needed = set(compress(program.outputs, wanted))
        for equation in reversed(program.equations):
            if not needed.isdisjoint(equation.results):
                needed.update(compress(equation.operands, self._live(equation, needed)[0]))
        return needed

    def _live(self, equation: Equation, needed: set[Value]) -> tuple[list[bool], tuple[bool, ...]]:
        """Which operands are read, and which results are computed."""
        if equation.primitive is not SCAN:
            return [True] * len(equation.operands), (True,)
        body, carries = equation.params["body"], equation.params["carries"]
        is_kept = tuple(each in needed for each in equation.results)
        while True:
            is_read = [each in self._needed(body, is_kept) for each in body.inputs]
            carried = tuple(a or b for a, b in zip(is_read[:carries], is_kept, strict=False))
            if carried == is_kept[:carries]:
                return [*carried, *is_read[carries:]], is_kept
            is_kept = carried + is_kept[carries:]

    def _loop(
        self,
        operands: Values,
        is_read: list[bool],
        is_kept: tuple[bool, ...],
        body: Program,
        carries: int,
        rows: int,
        count: int,
        reverse: bool,
    ) -> Values:
        read = [
            (x, given) if flag else None
            for x, given, flag in zip(body.inputs, operands, is_read, strict=True)
        ]
        first, tables, shared = (dict(filter(None, each)) for each in parts(read, carries, rows))
        self.compute(body, is_kept, shared)

        def turn(carried: Values, row: Values) -> tuple[Values, Values]:
            values = shared | dict(zip([*first, *tables], carried + row, strict=True))
            self.compute(body, is_kept, values)
            found = [values.get(each, each) for each in compress(body.outputs, is_kept)]
            return found[: len(first)], found[len(first) :]

        last, stacked = loop(turn, list(first.values()), list(tables.values()), count, reverse)
        return last + stacked
