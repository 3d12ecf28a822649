"""Replaces the groups of a program's equations with regions, from the last to the first.

In that order it is known which of a group's results are needed outside it.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from gradserve_compiler.regions.admitting import Limits, is_pointwise
from gradserve_compiler.regions.grouping import (
    Family,
    Group,
    Grouper,
    bytes_of,
    weight,
    work_of,
)
from gradserve_compiler.regions.rows import VIEWS, OutOfTimeError, Region, UnfitError, is_arange
from gradserve_compiler.transforms.simplify import forward_writes
from gradserve_core.dtypes import TensorType
from gradserve_core.ir import Constant, Equation, Primitive, Program, Value
from gradserve_core.primitives.gather import SCATTER_ADD
from gradserve_core.primitives.linalg import DOT

# A longer region takes the compiler too long.
MOST_EQUATIONS = 3000
# A single elementwise step is worth a kernel from this many elements on.
LEAST_ALONE = 1 << 16
# Moving a byte takes as long as about this many additions.
WORK_PER_BYTE = 3


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class _Unlisted(Primitive):
    def __post_init__(self) -> None:
        """It is made after all transformations, so it has no rules and stays out of the list."""


def _no_rule(*arguments: Any, **params: Any) -> Any:
    raise AssertionError("a region is never transformed")


# `kernel` is what `Finder`'s `generate` has made of it.
REGION = _Unlisted(
    name="region",
    type_rule=lambda *operands, kernel, types: types,
    batch=_no_rule,
    examples=[],
    has_body=True,
)


class Finder:
    """`generate` may raise UnfitError or OutOfTimeError.

    `cuts` gathers equations that end a region, and why.
    """

    def __init__(self, limits: Limits, generate: Callable[[Region], object]) -> None:
        self._limits, self._generate = limits, generate
        self.cuts: list[tuple[Equation, str]] = []

    def with_regions(self, program: Program) -> Program:
        grouper = Grouper(program, self._limits)
        pending, needed = grouper.groups(), set(program.outputs)
        found: list[Equation] = []

        def add(equation: Equation) -> None:
            found.append(equation)
            needed.update(equation.operands)

        while pending:
            equations, family = pending.pop()
            # A view that is needed outside stays a view, of a tensor that the region stores.
            for each in reversed(equations):
                if not needed.isdisjoint(each.results) and (not family or each.primitive in VIEWS):
                    add(self._alone(each, grouper.reasons.get(each.results[0], "")))
            kept = [each for each in equations if family and each.primitive not in VIEWS]
            if not (outputs := [x for each in kept for x in each.results if x in needed]):
                continue
            assert family
            needed.difference_update(
                x for e in equations if e.primitive in VIEWS for x in e.results
            )
            region = _region(grouper, Group(equations, family), outputs)
            own = {each.results[0] for each in region.program.equations}
            equations = [each for each in equations if each.results[0] in own]
            try:
                if made := self._made(region):
                    add(made)
                    self._note_totals(grouper, region)
                    continue
                pending += [Group([each]) for each in equations]
            except UnfitError as error:
                pending += self._halves(equations, family, str(error))
        return Program(program.inputs, tuple(found[::-1]), program.outputs)

    def _made(self, region: Region) -> Equation | None:
        """It is None if one of the fixed kernels does all of the region's work as well."""
        inputs, equations, outputs = (
            region.program.inputs,
            region.program.equations,
            region.program.outputs,
        )
        working = [each for each in equations if each.primitive not in VIEWS]
        if len(working) == 1 and not _gains_alone(working[0]):
            return None
        if len(working) > MOST_EQUATIONS:
            raise UnfitError("one kernel for all of it would be too long")
        try:
            kernel = self._generate(region)
        except OutOfTimeError:
            self.cuts.append((working[0], "the program has as much generated code as it may"))
            return None
        params = {"kernel": kernel, "types": tuple(TensorType(x.shape, x.dtype) for x in outputs)}
        return Equation(REGION, inputs, params, outputs, working[0].origin)

    def _halves(self, equations: Sequence[Equation], family: Family, reason: str) -> list[Group]:
        working = [at for at, each in enumerate(equations) if each.primitive not in VIEWS]
        self.cuts.append((equations[middle := working[len(working) // 2]], reason))
        if len(working) == 1:
            return [Group([each]) for each in equations]
        # Each half knows only its own links, so it cannot take the other's work in again.
        return [
            Group(
                part,
                family._replace(links={e.results[0]: family.links[e.results[0]] for e in part}),
            )
            for part in (equations[:middle], equations[middle:])
        ]

    def _alone(self, equation: Equation, reason: str) -> Equation:
        if reason and equation.primitive not in VIEWS:
            self.cuts.append((equation, reason))
        if not equation.primitive.has_body:
            return equation
        body = self.with_regions(forward_writes(equation.params["body"]))
        return equation._replace(params={**equation.params, "body": body})

    def _note_totals(self, grouper: Grouper, region: Region) -> None:
        for x in region.program.inputs if region.lengths else ():
            if (total := grouper.total_behind(x, region)) is not None:
                self.cuts.append((total, "it combines all rows, and later steps need it for each"))


def _region(grouper: Grouper, group: Group, outputs: Sequence[Value]) -> Region:
    """What earlier stages computed for the same rows is computed again if that beats reading it."""
    family = group.family
    assert family

    def closure(repeats: bool) -> tuple[float, Region]:
        stored: dict[Value, None] = {}
        while True:
            known, taken = len(stored), _taken(grouper, group, outputs, repeats, stored)
            # A tensor that must be read anyway is not also computed, so this may take turns.
            if not any(grouper.made[x].results[0] in taken for x in [*stored][known:]):
                break
        equations = sorted(taken.values(), key=lambda each: grouper.places[each.results[0]])
        made = {x for each in equations for x in each.results}
        read = [
            x
            for x in dict.fromkeys(x for each in equations for x in each.operands)
            if x not in made and not isinstance(x, Constant)
        ]
        # A tensor that an earlier stage has to store for this one is moved twice.
        moved = sum(bytes_of(x) * (1 + _is_in(grouper.made.get(x), family)) for x in read)
        work = sum(weight(each) * work_of(each) for each in equations)
        program = Program(tuple(read), tuple(equations), tuple(outputs))
        return moved + work / WORK_PER_BYTE, Region(program, family.lengths, family.links)

    return min(map(closure, (False, True)), key=lambda each: each[0])[1]


def _taken(
    grouper: Grouper,
    group: Group,
    outputs: Sequence[Value],
    repeats: bool,
    stored: dict[Value, None],
) -> dict[Value, Equation]:
    """The equations that lead to the outputs, by their first results. It adds to `stored`."""
    family, own = group.family, {each.results[0] for each in group.equations}
    assert family
    taken = {(maker := grouper.made[x]).results[0]: maker for x in outputs}
    pending = list(taken.values())
    while pending:
        is_linked = (equation := pending.pop()).results[0] in family.links
        for place, x in enumerate(equation.operands):
            if x in stored or x not in grouper.made:
                continue
            maker = grouper.made[x]
            is_row = repeats and is_linked and grouper.is_fusible(family, equation, place)
            if not (maker.results[0] in own or is_row or grouper.is_cheap(x)):
                stored[x] = None
            elif maker.results[0] not in taken:
                pending.append(taken.setdefault(maker.results[0], maker))
    return taken


def _is_in(equation: Equation | None, family: Family) -> bool:
    return equation is not None and equation.results[0] in family.links


def _gains_alone(equation: Equation) -> bool:
    if equation.primitive.has_body or equation.primitive in (DOT, SCATTER_ADD):
        return True
    is_costly = is_arange(equation) or (is_pointwise(equation) and work_of(equation) > 1)
    return is_costly and equation.results[0].size > LEAST_ALONE
