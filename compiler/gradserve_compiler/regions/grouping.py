"""Chooses the rows for a program's equations, and groups those that can run in one pass."""

import itertools
import math
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

from gradserve_compiler.regions.admitting import Limits, is_pointwise, why_never, why_not
from gradserve_compiler.regions.rows import (
    VIEWS,
    Graph,
    Link,
    Region,
    RowAxis,
    Rows,
    is_arange,
    link,
    row_count,
    tensors_of,
)
from gradserve_core.ir import Constant, Equation, Program, Value
from gradserve_core.primitives.elementwise import CONVERT
from gradserve_core.primitives.elementwise_rules import Elementwise
from gradserve_core.primitives.gather import GATHER

MOST_FAMILIES = 64
# Rows that are longer than this need large teams or long code.
LONG_ROW = 256
# A launch takes as long as this many elements.
LAUNCH_ELEMENTS = 4096
# A value with no more work than this is computed anew wherever it is needed.
MOST_REPEATED_WORK = 12


class Family(NamedTuple):
    """Equations that have the same rows. `links` are by their first results."""

    lengths: tuple[int, ...]
    links: Mapping[Value, Link]


class Group(NamedTuple):
    """Equations that can run together, in order. One that no region holds has no family."""

    equations: Sequence[Equation]
    family: Family | None = None


def weight(equation: Equation) -> int:
    """Roughly what it costs to run the equation by itself, in elements."""
    if equation.primitive in VIEWS:
        return 0
    if is_arange(equation):
        # It is nearly always computed anew where it is needed, so it must not decide the rows.
        return 1
    if equation.primitive.has_body:
        count: int = equation.params["count"]
        return count * (LAUNCH_ELEMENTS + sum(map(weight, equation.params["body"].equations)))
    # A look-up reads only what it picks from its table.
    tensors = tensors_of(equation)[equation.primitive is GATHER :]
    return LAUNCH_ELEMENTS + max(x.size for x in tensors)


class Grouper:
    """Starts from the heaviest equation that is left, and takes the rows that reach the most."""

    def __init__(self, program: Program, limits: Limits) -> None:
        self._program, self._limits = program, limits
        self.made = {x: each for each in program.equations for x in each.results}
        # By an equation's first result: why it was left out of a family.
        self.reasons = {
            x.results[0]: why for x in program.equations if (why := why_never(x, limits))
        }
        self._graph = Graph(x for x in program.equations if x.results[0] not in self.reasons)
        self._taken = set(self.reasons)
        self.places = {each.results[0]: place for place, each in enumerate(program.equations)}
        self._loops = sum(each.primitive.has_body for each in program.equations)
        self._trees: dict[Value, tuple[int, frozenset[Value]] | None] = {}
        for equation in program.equations:
            self._trees[equation.results[0]] = self._tree(equation)

    def groups(self) -> list[Group]:
        """They are in an order in which they can run."""
        groups, families = [Group([each]) for each in self._program.equations], 0
        for equation in sorted(self._program.equations, key=weight, reverse=True):
            if families == MOST_FAMILIES or not weight(equation):
                break
            if equation.results[0] not in self._taken and (family := self._family_of(equation)):
                self._taken.update(family.links)
                groups, families = self._staged(groups, family), families + 1
        return groups

    def _family_of(self, equation: Equation) -> Family | None:
        tensors = equation.results if equation.primitive is GATHER else tensors_of(equation)
        if equation.primitive.has_body:
            tensors = equation.results[: equation.params["carries"]] or equation.results
        seed = max((x for x in tensors if not isinstance(x, Constant)), key=lambda x: x.size)
        best, most, place = None, (0.0, 0), tensors_of(equation).index(seed)
        refusals = []
        for rows in _choices(seed):
            own = link(equation, place, rows)
            if reason := why_not(equation, own, self._limits):
                # The reason that is kept is the one for the most rows that stay apart.
                refusals.append((own is not None, row_count(rows), reason))
                continue
            # A single row takes in all that is small, connected or not, which saves launches.
            seeds = {seed: rows} if rows else dict.fromkeys(self.made, rows)
            links, _ = self._graph.flood(seeds, self._admits)
            if (score := (self._gain(links, seed, rows), row_count(rows))) > most:
                best, most = Family(tuple(each.length for each in rows), links), score
        if refusals and not best:
            self.reasons[equation.results[0]] = max(refusals)[2]
        return best

    def _gain(self, links: Mapping[Value, Link], seed: Value, rows: Rows) -> float:
        """The weight that is covered, less a little for whatever makes a kernel slower."""
        # An operand that has only some of the row axes costs a division.
        total = sum(weight(self.made[x]) * (1 - each.is_uneven / 64) for x, each in links.items())
        doublings = max(0, math.log2(seed.size / row_count(rows) / LONG_ROW))
        return total / (1 + doublings / 48) / (1 + self._waits(links) / 4) * (1 if rows else 0.75)

    def _waits(self, links: Mapping[Value, Link]) -> int:
        """How many times, up to twice, the rows must wait for a total over all of them."""
        places = [self.places[x] for x in links]
        waits, most = dict[Value, int](), 0
        for equation in self._program.equations[
            min(places, default=0) : max(places, default=0) + 1
        ]:
            own = max([waits.get(x, 0) for x in equation.operands], default=0)
            if found := links.get(equation.results[0]):
                most, own = max(most, own), own + found.is_total
            waits.update(dict.fromkeys(equation.results, own))
        return min(most, 2)

    def _admits(self, equation: Equation, found: Link | None) -> bool:
        return equation.results[0] not in self._taken and not why_not(equation, found, self._limits)

    def is_fusible(self, family: Family, equation: Equation, place: int) -> bool:
        """Whether an equation of the family can take that operand straight from its own row."""
        x, links = equation.operands[place], family.links
        if x not in self.made or not (source := links.get((maker := self.made[x]).results[0])):
            return False
        rows = source.rows[len(maker.operands) + maker.results.index(x)]
        if rows is None or rows != links[equation.results[0]].rows[place]:
            return False
        is_table = (
            equation.primitive.has_body
            and 0 <= place - equation.params["carries"] < equation.params["rows"]
        )
        # Each loop computes its tables anew, so one that is costly is stored.
        return not (is_table and self._loops > 1) or self._is_cheap_for_loops(x)

    def total_behind(self, x: Value, region: Region) -> Equation | None:
        """Finds a total over the region's own rows that the tensor is made of, by small steps."""
        pending, seen = [x], set()
        while pending:
            if (maker := self.made.get(x := pending.pop())) and x not in seen:
                seen.add(x)
                if not (found := region.links.get(maker.results[0])):
                    pending += [each for each in maker.operands if each.size <= x.size]
                elif found.is_total:
                    return maker
        return None

    def _is_cheap_for_loops(self, x: Value) -> bool:
        while (maker := self.made.get(x)) and maker.primitive in VIEWS:
            x = maker.operands[0]
        return not (maker and is_pointwise(maker)) or self.is_cheap(x)

    def is_cheap(self, x: Value) -> bool:
        """Whether it is better computed anew from other tensors than read from memory."""
        if x in self.made and self.made[x].primitive in VIEWS:
            return True
        if not (tree := self._trees.get(x)):
            return False
        return sum(map(bytes_of, tree[1])) <= 2 * bytes_of(x) + LAUNCH_ELEMENTS

    def _tree(self, equation: Equation) -> tuple[int, frozenset[Value]] | None:
        """The work of the elementwise steps that lead to it, and the tensors that those read."""
        primitive = equation.primitive
        if equation.results[0] in self.reasons:
            return None
        if is_arange(equation):
            return 0, frozenset()
        if not (is_pointwise(equation) or primitive in VIEWS):
            return None
        work, leaves = work_of(equation), set[Value]()
        for x in set(equation.operands):
            if tree := self._trees.get(x):
                work, leaves = work + tree[0], leaves | tree[1]
            elif x in self.made and is_pointwise(self.made[x]) and primitive not in VIEWS:
                return None
            elif not isinstance(x, Constant):
                leaves.add(x)
        return (work, frozenset(leaves)) if work <= MOST_REPEATED_WORK else None

    def _staged(self, groups: list[Group], family: Family) -> list[Group]:
        """A family's equation waits for the next stage if an operand must come through memory."""
        stages: dict[Value, int] = {}
        members, others = (
            defaultdict[int, list[Equation]](list),
            defaultdict[int, list[Group]](list),
        )
        for group in groups:
            is_member, stage = group.equations[0].results[0] in family.links, 0
            for equation in group.equations:
                for place, x in enumerate(equation.operands):
                    if x in stages:
                        is_own = self.made[x].results[0] in family.links
                        is_direct = is_member and self.is_fusible(family, equation, place)
                        stage = max(stage, stages[x] + (is_own and not is_direct))
            stages.update((x, stage) for each in group.equations for x in each.results)
            if is_member:
                members[stage] += group.equations
            else:
                others[stage].append(group)
        found = []
        for stage in sorted({*members, *others}):
            found += others[stage] + [Group(members[stage], family)] * bool(members[stage])
        return found


def _choices(x: Value) -> Iterator[Rows]:
    axes = [RowAxis(length, axis) for axis, length in enumerate(x.shape) if length > 1]
    if len(axes) <= 4:
        for count in range(len(axes), -1, -1):
            yield from itertools.combinations(axes, count)
    else:
        yield from (tuple(axes[:count]) for count in range(len(axes), -1, -1))
        yield from (tuple(axes[count:]) for count in range(1, len(axes)))


def work_of(equation: Equation) -> int:
    """For each element, in additions."""
    primitive = equation.primitive
    if isinstance(primitive, Elementwise):
        return primitive.work
    return 0 if primitive in VIEWS else 1 if primitive is CONVERT else 4


def bytes_of(x: Value) -> int:
    return x.size * x.dtype.itemsize
