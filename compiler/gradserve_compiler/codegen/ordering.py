"""Puts a thread's statements in the order in which they will run, and drops those not needed."""

from collections import defaultdict
from collections.abc import Iterator
from typing import NamedTuple

from gradserve_compiler.codegen.scalars import Code, Scalar, Scope

LOOPS = ("tiles", "loop")
# So many loads are started together, ahead of the work that needs the first of them.
LOADS_AT_ONCE = 64
_WITHOUT_REGISTERS = (
    "constant",
    "literal",
    "buffer",
    "array",
    "store",
    "assign",
    "barrier",
    *LOOPS,
)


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


def ordered(code: Code) -> Ordered:
    """Takes the order of the program or the order of demand, whichever needs fewer registers."""
    return min((_Orderer(code, flag).result() for flag in (False, True)), key=lambda x: x.registers)


class _Orderer:
    def __init__(self, code: Code, by_step: bool) -> None:
        self._top, self._by_step = code.top, by_step
        self._bodies = defaultdict[Scope, list[Scalar]](list)
        self._placed: set[Scalar] = set()
        self._needed = _needed(code.top)
        self._loads: dict[Scope, list[Scalar]] = {}

    def result(self) -> Ordered:
        self._order(self._top)
        found = Ordered(self._top, self._bodies, 0)
        return found._replace(registers=_most_live(found))

    def _order(self, scope: Scope) -> None:
        statements = [each for each in scope.statements if each in self._needed]
        if self._by_step:
            statements.sort(key=lambda each: each.step)
        waits: set[Scalar] = set()
        for each in scope.statements:
            if any(x in waits or (x.op == "load" and x.scope is scope) for x in each.arguments):
                waits.add(each)
        free = [x for x in statements if x.op == "load" and x not in waits and not x.after]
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


def _most_live(code: Ordered) -> int:
    statements = list(code.walk())
    ends = {each.detail[0]: at for at, each in enumerate(statements) if each.op in LOOPS}
    last: dict[Scalar, int] = {}
    for at, each in enumerate(statements):
        for x in each.arguments:
            # What a loop reads from outside stays live until the loop has ended.
            scope, end = each.scope, at
            while scope.parent and scope is not x.scope:
                scope, end = scope.parent, ends[scope]
            last[x] = max(end, last.get(x, 0))
    changes = [0] * (len(statements) + 1)
    for at, each in enumerate(statements):
        if each.op not in _WITHOUT_REGISTERS and each.op != "read" and each in last:
            changes[at] += each.dtype.itemsize // 4
            changes[last[each]] -= each.dtype.itemsize // 4
    live = most = 0
    for change in changes:
        live += change
        most = max(most, live)
    return most
