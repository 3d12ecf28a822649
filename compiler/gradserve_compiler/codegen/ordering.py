"""Puts a thread's statements in the order in which they will run, and drops those not needed."""

from collections import defaultdict
from collections.abc import Callable, Iterator
from functools import cache, partial
from itertools import accumulate
from operator import attrgetter
from typing import NamedTuple

from gradserve_compiler.codegen.scalars import Code, Scalar, Scope

LOOPS = ("tiles", "loop")
# So many loads are started together, ahead of the work that needs the first of them.
LOADS_AT_ONCE = 64
_WITHOUT_REGISTERS = {"constant", "literal", "buffer", "array", "read"}
_WITHOUT_REGISTERS |= {"store", "assign", "barrier", *LOOPS}
_STEP = attrgetter("step")


class Ordered(NamedTuple):
    """`registers` estimates how many 32-bit values a thread holds at once."""

    top: Scope
    bodies: dict[Scope, list[Scalar]]
    registers: int

    def walk(self, scope: Scope | None = None) -> Iterator[Scalar]:
        """A loop comes after its body."""
        for each in self.bodies[scope or self.top]:
            if each.op in LOOPS:
                yield from self.walk(each.detail[0])
            yield each


class _Needed(NamedTuple):
    """A scope's statements that have a use, and those of its loads that wait for nothing in it."""

    statements: list[Scalar]
    free_loads: list[Scalar]


def ordered(code: Code) -> Ordered:
    """Takes the order of the program or the order of demand, whichever needs fewer registers."""
    needed = cache(partial(_needed_in, _needed(code.top)))
    orders = (_Orderer(code.top, needed, by_step).result() for by_step in (False, True))
    return min(orders, key=lambda each: each.registers)


class _Orderer:
    def __init__(self, top: Scope, needed: Callable[[Scope], _Needed], by_step: bool) -> None:
        self._top, self._needed, self._by_step = top, needed, by_step
        self._bodies = defaultdict[Scope, list[Scalar]](list)
        self._placed: set[Scalar] = set()
        self._loads: dict[Scope, list[Scalar]] = {}

    def result(self) -> Ordered:
        self._order(self._top)
        found = Ordered(self._top, self._bodies, 0)
        return found._replace(registers=_most_live(found))

    def _order(self, scope: Scope) -> None:
        statements, free = self._needed(scope)
        if self._by_step:
            statements, free = sorted(statements, key=_STEP), sorted(free, key=_STEP)
        self._loads[scope] = free[::-1]
        self._start_loads(scope)
        for each in statements:
            self._place(each)

    def _start_loads(self, scope: Scope) -> None:
        pending = self._loads.get(scope, [])
        batch, pending[-LOADS_AT_ONCE:] = pending[-LOADS_AT_ONCE:], []
        for each in batch[::-1]:
            self._place(each, False)

    def _place(self, scalar: Scalar, may_start_loads: bool = True) -> None:
        if scalar in self._placed:
            return
        if may_start_loads and scalar.op == "load" and scalar in self._loads.get(scalar.scope, ()):
            self._start_loads(scalar.scope)
            self._place(scalar, False)
            return
        if scalar.after:
            self._place(scalar.after)
        for each in scalar.arguments:
            if each not in self._placed:
                self._place(each)
        if scalar.op in LOOPS:
            self._order(scalar.detail[0])
        if scalar not in self._placed:
            self._placed.add(scalar)
            self._bodies[scalar.scope].append(scalar)


def _needed(top: Scope) -> set[Scalar]:
    pending, found = [each for each in top.statements if each.is_effect], set[Scalar]()
    while pending:
        if (scalar := pending.pop()) not in found:
            found.add(scalar)
            pending += scalar.arguments
            if scalar.op in LOOPS:
                pending += [each for each in scalar.detail[0].statements if each.is_effect]
    return found


def _needed_in(needed: set[Scalar], scope: Scope) -> _Needed:
    statements = [each for each in scope.statements if each in needed]
    # This gathers the scope's loads, and all that is computed from them.
    loaded, free = set[Scalar](), []
    for each in statements:
        if not loaded.isdisjoint(each.arguments):
            loaded.add(each)
        elif each.op == "load":
            loaded.add(each)
            free += [] if each.after else [each]
    return _Needed(statements, free)


def _most_live(code: Ordered) -> int:
    statements = list(code.walk())
    ends = {each.detail[0]: at for at, each in enumerate(statements) if each.op in LOOPS}
    last: dict[Scalar, int] = {}
    for at, each in enumerate(statements):
        for x in each.arguments:
            # What a loop reads from outside stays live until the loop has ended.
            scope, end = each.scope, at
            while scope is not x.scope and scope.parent:
                scope, end = scope.parent, ends[scope]
            if end > last.get(x, -1):
                last[x] = end
    changes = [0] * (len(statements) + 1)
    for at, each in enumerate(statements):
        if each.op not in _WITHOUT_REGISTERS and each in last:
            changes[at] += (words := each.dtype.itemsize // 4)
            changes[last[each]] -= words
    return max(accumulate(changes))
