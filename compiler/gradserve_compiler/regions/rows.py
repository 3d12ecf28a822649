"""Follows rows through a program. A row is a share of the work that needs no other share.

Rows are numbered by one or more *row axes*, such as the policies of a book, or an image's height
and width. Each row axis lies within one axis of a tensor, which after a reshape may be longer.
"""

import math
from collections import defaultdict, deque
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import lru_cache
from typing import NamedTuple, TypeAlias

from gradserve_compiler.transforms.scan import SCAN
from gradserve_core.dtypes import Shape
from gradserve_core.ir import Constant, Equation, Program, Value, is_known
from gradserve_core.primitives import index, reduce, scan, shape
from gradserve_core.primitives.gather import GATHER, SCATTER_ADD
from gradserve_core.primitives.linalg import DOT
from gradserve_kernels.runtime.lanes import strides_of


class RowAxis(NamedTuple):
    """One step along it moves `step` places along the tensor's `axis`."""

    length: int
    axis: int
    step: int = 1


# These are the row axes of one tensor. A tensor that all rows share has None in their place.
Rows: TypeAlias = tuple[RowAxis, ...]
# Tensors of one equation have equal labels on the axes that correspond, as in an einsum.
Labels: TypeAlias = Sequence[int | None]

VIEWS = (shape.RESHAPE, shape.BROADCAST, shape.TRANSPOSE, index.SLICE)
# These may also combine all rows into one result.
TOTALS = (reduce.SUM, reduce.MEAN, reduce.MAX, reduce.MIN, DOT)


class Link(NamedTuple):
    """The rows of an equation's operands and then of its results.

    With `is_total`, the equation combines all rows. `is_uneven` says that an operand has only some
    of the row axes.
    """

    rows: tuple[Rows | None, ...]
    is_total: bool = False
    is_uneven: bool = False


def row_count(rows: Rows) -> int:
    return math.prod(each.length for each in rows)


def tensors_of(equation: Equation) -> tuple[Value, ...]:
    return equation.operands + equation.results


def is_arange(equation: Equation) -> bool:
    is_counting = equation.primitive is scan.CUMSUM and is_known(equation.operands[0], 1)
    return is_counting and equation.results[0].dtype == index.INDEX


def are_adjacent(x: Value, rows: Rows) -> bool:
    """Whether the next row starts at the next element, so that a row's own elements lie apart."""
    return bool(rows) and rows[-1].step * strides_of(x.shape)[rows[-1].axis] == 1


def link(equation: Equation, place: int, rows: Rows) -> Link | None:
    """Given the rows of `tensors_of(equation)[place]`. It is None if the equation mixes rows."""
    tensors = tensors_of(equation)
    if not rows:
        return Link((rows,) * len(tensors))
    if equation.primitive is SCAN:
        return _link_scan(equation, place, rows)
    if equation.primitive is shape.RESHAPE:
        other = _reshaped(rows, tensors[place].shape, tensors[1 - place].shape)
        return Link((other, rows) if place else (rows, other)) if other else None
    labels = _labels(equation)
    wanted = [labels[place][each.axis] for each in rows]
    if None in wanted:
        return None
    counts = [sum(label in own for label in wanted) for own in labels]
    found = tuple(
        tuple(each._replace(axis=own.index(n)) for each, n in zip(rows, wanted, strict=True))
        if count == len(rows)
        else None
        for own, count in zip(labels, counts, strict=True)
    )
    if found[-1] is None and (counts[-1] or equation.primitive not in TOTALS):
        return None
    return Link(found, found[-1] is None, any(0 < count < len(rows) for count in counts))


def _labels(equation: Equation) -> list[Labels]:
    primitive, operands, params, (out,), _ = equation
    own = range(len(out.shape))
    if primitive is DOT:
        return [(0, 1, 3), (0, 3, 2), own]
    if primitive is GATHER:
        return [(0, 1, None, 3), (1, 2), own]
    if primitive is SCATTER_ADD:
        return [(0, 1, None, 3), (1, None), own]
    if primitive is shape.TRANSPOSE:
        return [own, params["axes"]]
    if primitive is index.SLICE:
        window, x = params["window"], operands[0]
        return [range(len(x.shape)), _window_labels(window, x.shape)]
    if primitive is index.UPDATE:
        return [own, *(_window_labels(each, out.shape) for each in params["windows"]), own]
    if primitive is reduce.REDUCTION_VJP or ("axis" in params and not is_arange(equation)):
        mixed = params.get("axes") or (params["axis"],)
        return [[None if axis in mixed else axis for axis in own]] * (len(operands) + 1)
    if "axes" in params:
        return [own, [None if axis in params["axes"] else axis for axis in own]]
    return [*(_broadcast_labels(x.shape, out.shape) for x in operands), own]


def _window_labels(window: index.Window, whole: Shape) -> Labels:
    entries = [(axis, each) for axis, each in enumerate(window) if isinstance(each, range)]
    return [axis if each == range(whole[axis]) else None for axis, each in entries]


def _broadcast_labels(own: Shape, whole: Shape) -> Labels:
    numbered = enumerate(own, len(whole) - len(own))
    return [axis if length == whole[axis] else None for axis, length in numbered]


def _reshaped(rows: Rows, old: Shape, new: Shape) -> Rows | None:
    found, old_strides, new_strides = [], strides_of(old), strides_of(new)
    for length, axis, step in rows:
        stride = step * old_strides[axis]
        for at, (size, own) in enumerate(zip(new, new_strides, strict=True)):
            if stride % own == 0 and size * own % (stride * length) == 0:
                found.append(RowAxis(length, at, stride // own))
                break
        else:
            return None
    return tuple(found)


class Graph:
    """Equations, by the tensors that they read and write."""

    def __init__(self, equations: Iterable[Equation]) -> None:
        self._uses = defaultdict[Value, list[tuple[Equation, int]]](list)
        for equation in equations:
            for place, x in enumerate(tensors_of(equation)):
                if not isinstance(x, Constant):
                    # A tensor's own equation comes first, so it is linked with the tensor's rows.
                    self._uses[x].append((equation, place))

    def flood(
        self,
        seeds: Mapping[Value, Rows],
        admits: Callable[[Equation, Link | None], bool],
        twins: Mapping[Value, Sequence[Value]] = {},
    ) -> tuple[dict[Value, Link], dict[Value, Rows]]:
        """Spreads rows from the seeds through each equation that `admits` lets in.

        Gives those equations' links by their first results, and the rows of the tensors reached.
        """
        links, reached, pending = dict[Value, Link](), dict(seeds), deque(seeds)
        while pending:
            rows = reached[x := pending.popleft()]
            neighbours: list[tuple[Value, Rows | None]] = [(y, rows) for y in twins.get(x, ())]
            for equation, place in self._uses.get(x, ()):
                if equation.results[0] in links:
                    continue
                if admits(equation, found := link(equation, place, rows)) and found:
                    links[equation.results[0]] = found
                    neighbours += zip(tensors_of(equation), found.rows, strict=True)
            for other, own in neighbours:
                if own is not None and other not in reached and not isinstance(other, Constant):
                    reached[other] = own
                    pending.append(other)
        return links, reached


def _link_scan(equation: Equation, place: int, rows: Rows) -> Link | None:
    inner = _body_tensors(equation)
    if (moved := _moved(rows, -inner[place][1])) is None:
        return None
    if (found := _flood_body(*_body_key(equation), inner[place][0], moved)) is None:
        return None
    reached = found[1]
    return Link(tuple(_moved(reached[x], extra) if x in reached else None for x, extra in inner))


def body_links(equation: Equation, linked: Link) -> dict[Value, Link]:
    """The links of the equations in the body of a scan that has this link."""
    for (x, extra), rows in zip(_body_tensors(equation), linked.rows, strict=True):
        if rows == ():
            return {e.results[0]: Link(((),) * len(tensors_of(e))) for e in _body(equation)}
        if (moved := rows and _moved(rows, -extra)) and (
            found := _flood_body(*_body_key(equation), x, moved)
        ):
            return found[0]
    return {}


def _body(equation: Equation) -> Sequence[Equation]:
    body: Program = equation.params["body"]
    return body.equations


def _body_key(equation: Equation) -> tuple[Program, int]:
    return equation.params["body"], equation.params["carries"]


def _body_tensors(equation: Equation) -> list[tuple[Value, int]]:
    """For each tensor of a scan, its counterpart in the body and how many more axes it has."""
    body, carries = _body_key(equation)
    inner = [*body.inputs, *body.inputs[:carries], *body.outputs[carries:]]
    pairs = zip(inner, tensors_of(equation), strict=True)
    return [(x, len(outer.shape) - len(x.shape)) for x, outer in pairs]


def _moved(rows: Rows, axes: int) -> Rows | None:
    moved = tuple(each._replace(axis=each.axis + axes) for each in rows)
    return moved if all(each.axis >= 0 for each in moved) else None


@lru_cache(maxsize=256)
def _flood_body(
    body: Program, carries: int, seed: Value, rows: Rows
) -> tuple[dict[Value, Link], dict[Value, Rows]] | None:
    """It is None unless the rows stay apart in every turn."""
    if isinstance(seed, Constant):
        return None
    twins = defaultdict[Value, list[Value]](list)
    pairs = list(zip(body.inputs[:carries], body.outputs, strict=False))
    for before, after in pairs:
        twins[before].append(after)
        twins[after].append(before)
    links, reached = Graph(body.equations).flood({seed: rows}, lambda *given: True, twins)
    for equation in body.equations:
        found = links.get(equation.results[0])
        # A view of a tensor that all rows share may be read in any way.
        is_free = not found and equation.primitive in VIEWS
        for place, x in enumerate(equation.operands if is_free else tensors_of(equation)):
            if x in reached and (not found or found.is_total or found.rows[place] != reached[x]):
                return None
    is_steady = all(reached.get(b, reached.get(a)) == reached.get(a) for a, b in pairs)
    return (links, reached) if is_steady else None


class Region(NamedTuple):
    """A program that runs row by row. `lengths` are those of its row axes.

    Every output's equation has a link. An equation without one is a copy of cheap outside work.
    """

    program: Program
    lengths: tuple[int, ...]
    links: Mapping[Value, Link]

    @property
    def row_count(self) -> int:
        return math.prod(self.lengths)


class UnfitError(Exception):
    """The region cannot become a kernel in this way. The text says why, for users."""


class OutOfTimeError(Exception):
    """No more regions of this program are to be tried, since compiling has taken long enough."""
