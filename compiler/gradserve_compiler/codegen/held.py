"""Tensors whose elements are all computed together, and then lie in a team's registers."""

import math
from collections.abc import Iterator, Sequence

from gradserve_compiler.codegen.indices import Index, Indexer, Point, flattened
from gradserve_compiler.codegen.scalars import Scalar, Scope
from gradserve_compiler.codegen.teams import Array, Place, Team
from gradserve_compiler.regions.rows import Rows, UnfitError
from gradserve_core.dtypes import DType, Shape


class RowPart:
    """The part of a tensor that belongs to one row. `axes` are the tensor's axes for its own."""

    def __init__(self, whole: Shape, rows: Rows | None) -> None:
        # Each axis is cut into pieces, which have a length and perhaps the number of a row axis.
        self._pieces: list[list[tuple[int, int | None]]] = []
        for axis, left in enumerate(whole):
            pieces: list[tuple[int, int | None]] = []
            own = [(x.step, x.length, n) for n, x in enumerate(rows or ()) if x.axis == axis]
            for step, length, number in sorted(own, reverse=True):
                pieces += [(left // (step * length), None), (length, number)]
                left = step
            self._pieces.append([each for each in [*pieces, (left, None)] if each[0] > 1])
        inner = [(at, x) for at, each in enumerate(self._pieces) for x, n in each if n is None]
        self.axes, self.shape = tuple(at for at, _ in inner), tuple(x for _, x in inner)

    def whole(self, row: Point, point: Point) -> Point:
        rest = iter(point)
        return tuple(
            flattened([next(rest) if n is None else row[n] for _, n in each], _lengths(each))
            for each in self._pieces
        )

    def part(self, indexer: Indexer, row: Point, point: Point) -> Point:
        found = []
        for index, pieces in zip(point, self._pieces, strict=True):
            indices = indexer.unflattened(index, _lengths(pieces))
            for own, (_, number) in zip(indices, pieces, strict=True):
                if number is None:
                    found.append(own)
                elif own != row[number]:
                    raise UnfitError("its loop mixes the rows")
        return tuple(found)


def _lengths(pieces: Sequence[tuple[int, int | None]]) -> Shape:
    return tuple(length for length, _ in pieces)


class Layout:
    """The elements of a small tensor that each thread has. `axis` is spread over the team."""

    def __init__(self, team: Team, shape: Shape, axis: int | None) -> None:
        self.team, self.shape, self.axis = team, shape, axis
        self.places = list(team.places(shape, axis))
        # These tell a thread's elements apart, on each axis.
        self._offsets = [
            {
                offset: n
                for n, offset in enumerate(sorted({p.point[at].offset for p in self.places}))
            }
            for at in range(len(shape))
        ]

    def __iter__(self) -> Iterator[Place]:
        return iter(self.places)

    def locate(self, point: Point) -> tuple[Index, int | None, int] | None:
        """An element's number among its holder's, and then the holder, as `Team.holder` has it."""
        local, member, distance = list(point), None, 0
        if (axis := self.axis) is not None:
            if (found := self.team.holder(point[axis], self.shape[axis])) is None:
                return None
            offset, member, distance = found
            local[axis] = Index((), self._offsets[axis][offset])
        return flattened(local, tuple(map(len, self._offsets))), member, distance


class Held:
    """`elements` are in the order of the layout's places."""

    def __init__(self, layout: Layout, elements: Sequence[Scalar]) -> None:
        self._layout, self._team, self._elements = layout, layout.team, elements
        self._arrays: dict[bool, Array] = {}

    def at(self, point: Point) -> Scalar:
        team, found = self._team, self._layout.locate(point)
        if found and not found[0].terms:
            number, member, distance = found
            x = self._elements[number.offset]
            return team.from_holder(x, member, distance)
        if found and found[1:] == (None, 0):
            return _load(team, self._array(False), found[0])
        return _load(team, self._array(True), flattened(point, self._layout.shape))

    def _array(self, is_shared: bool) -> Array:
        if is_shared in self._arrays:
            return self._arrays[is_shared]
        team, layout, elements = self._team, self._layout, self._elements
        scope = team.code.innermost(elements)
        size = math.prod(layout.shape) if is_shared else len(elements)
        array = self._arrays[is_shared] = team.array(scope, size, elements[0].dtype, is_shared)
        if not is_shared:
            for number, x in enumerate(elements):
                _store(team, scope, array, Index((), number), x, team.true)
            return array
        # The first barrier waits for those who still read what the last row left there.
        team.code.effect(scope, "barrier")
        for (point, is_real), x in zip(layout, elements, strict=True):
            _store(team, scope, array, flattened(point, layout.shape), x, is_real)
        team.code.effect(scope, "barrier")
        return array


class Stack:
    """What each turn of a loop gives. Each thread keeps its own elements of it in an array."""

    def __init__(self, layout: Layout, scope: Scope, count: int, dtype: DType) -> None:
        self._layout, self._shape = layout, (count, len(layout.places))
        self._array = layout.team.array(scope, math.prod(self._shape), dtype, False)

    def push(self, scope: Scope, turn: Index, elements: Sequence[Scalar]) -> None:
        team = self._layout.team
        for number, x in enumerate(elements):
            index = flattened([turn, Index((), number)], self._shape)
            _store(team, scope, self._array, index, x, team.true)

    def at(self, turn: Index, point: Point) -> Scalar:
        team, found = self._layout.team, self._layout.locate(point)
        if found is None or (found[1:] != (None, 0) and (turn.varies or found[0].varies)):
            raise UnfitError("its loop's results are needed by other threads than made them")
        number, member, distance = found
        x = _load(team, self._array, flattened([turn, number], self._shape))
        return team.from_holder(x, member, distance)


def _position(array: Array, index: Index) -> Index:
    return flattened([array.start, index.scaled(array.stride)], (1, 1))


def _load(team: Team, array: Array, index: Index) -> Scalar:
    return team.load(array.memory, _position(array, index))


def _store(team: Team, scope: Scope, array: Array, index: Index, x: Scalar, when: Scalar) -> None:
    team.store(scope, array.memory, _position(array, index), x, when)
