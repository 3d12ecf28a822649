"""Indices as sums of whole multiples of integers whose ranges are known.

In that form most reshapes need no division, and neighbouring elements are seen to be neighbours.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache, lru_cache
from typing import NamedTuple, TypeAlias

from gradserve_compiler.codegen.scalars import I4, I8, Code, Scalar
from gradserve_core.dtypes import MASK, DType, Shape
from gradserve_core.primitives.index import Window
from gradserve_kernels.runtime.lanes import ceil_div, strides_of


@dataclass(frozen=True, eq=False)
class Variable:
    """An integer from `low` to `high`. With `varies`, it differs among a team's threads."""

    scalar: Scalar
    low: int
    high: int
    varies: bool = False
    # If it is another variable clamped to a narrower range, this is that one.
    unclamped: "Variable | None" = None
    # If it is the remainder of a division, these are the dividend, the divisor and the quotient.
    division: "tuple[Index, int, Variable] | None" = None


class Index(NamedTuple):
    terms: tuple[tuple[Variable, int], ...] = ()
    offset: int = 0

    @property
    def low(self) -> int:
        return self.offset + sum([n * (x.low if n > 0 else x.high) for x, n in self.terms])

    @property
    def high(self) -> int:
        return self.offset + sum([n * (x.high if n > 0 else x.low) for x, n in self.terms])

    @property
    def varies(self) -> bool:
        return any(x.varies for x, _ in self.terms)

    def scaled(self, factor: int, offset: int = 0) -> "Index":
        terms = self.terms if factor == 1 else tuple([(x, n * factor) for x, n in self.terms])
        return Index(terms, self.offset * factor + offset)


# A point is an index for each axis of a tensor.
Point: TypeAlias = tuple[Index, ...]
ZERO = Index()
_strides_of = lru_cache(1024)(strides_of)


def index_of(variable: Variable) -> Index:
    return Index(((variable, 1),))


def flattened(point: Sequence[Index], shape: Shape) -> Index:
    factors: dict[Variable, int] = {}
    offset, pending = 0, list(zip(point, _strides_of(shape), strict=True))
    while pending:
        index, stride = pending.pop()
        offset += index.offset * stride
        for x, factor in index.terms:
            factors[x] = factors.get(x, 0) + factor * stride
        # A quotient and a remainder that have come together again are their dividend.
        for x, factor in () if pending else list(factors.items()):
            if x.division and factors.get(x.division[2]) == factor * x.division[1]:
                del factors[x], factors[x.division[2]]
                pending.append((x.division[0], factor))
                break
    terms = sorted(factors.items(), key=lambda term: _age(term[0]))
    return Index(tuple([term for term in terms if term[1]]), offset)


def _age(x: Variable) -> tuple[int, int]:
    """Terms from outer loops are added first, so that their sum is computed outside."""
    return x.scalar.scope.depth, x.scalar.number


class Indexer:
    """Does the arithmetic on indices that needs new variables, and makes each of those once."""

    def __init__(self, code: Code) -> None:
        self._code = code
        # A region asks about the same few indices for each of its tensors, so answers are kept.
        self.scalar, self.reshaped = cache(self._scalar), cache(self._reshaped)
        self.divided, self.restricted = cache(self._divided), cache(self._restricted)
        self.within, self.flattened = cache(self._within), cache(flattened)
        self._divisions: dict[tuple[Index, int], tuple[Index, Index]] = {}
        self._clamped: dict[tuple[Variable, int, int], Variable] = {}
        self._whole: dict[Index, Variable] = {}
        self._looked_up: dict[tuple[Scalar, bool], Variable] = {}

    def _scalar(self, index: Index) -> Scalar:
        dtype = _dtype_for(index)
        terms = [x.scalar.to(dtype) * factor for x, factor in index.terms]
        if not terms:
            return self._code.constant(index.offset, dtype)
        return sum(terms[1:], terms[0]) + index.offset

    def address(self, index: Index) -> tuple[Scalar, tuple[int, int]]:
        """A base, the offset from it, and a number that the base is always a multiple of."""
        base = Index(index.terms)
        return self.scalar(base), (index.offset, math.gcd(*[n for _, n in index.terms]))

    def unflattened(self, index: Index, shape: Shape) -> Point:
        point = []
        for length in shape[:0:-1]:
            index, rest = self.divided(index, length)
            point.append(rest)
        return (index if shape[0] > 1 else ZERO, *point[::-1]) if shape else ()

    def _reshaped(self, point: Point, shape: Shape, new_shape: Shape) -> Point:
        return self.unflattened(flattened(point, shape), new_shape)

    def _divided(self, index: Index, divisor: int) -> tuple[Index, Index]:
        if divisor == 1:
            return index, ZERO
        rest = Index(tuple([term for term in index.terms if term[1] % divisor]), index.offset)
        whole = tuple([(x, n // divisor) for x, n in index.terms if not n % divisor])
        quotient = Index(whole, rest.low // divisor)
        rest = rest.scaled(1, -quotient.offset * divisor)
        if rest.high < divisor:
            return quotient, rest
        if (rest, divisor) not in self._divisions:
            scalar, varies = self.scalar(rest), rest.varies
            more = Variable(scalar // divisor, 0, rest.high // divisor, varies)
            left = Variable(scalar % divisor, 0, divisor - 1, varies, None, (rest, divisor, more))
            self._divisions[rest, divisor] = index_of(more), index_of(left)
        extra, rest = self._divisions[rest, divisor]
        return flattened([quotient, extra], (1, 1)), rest

    def _restricted(self, index: Index, low: int, high: int) -> tuple[Scalar, Index]:
        """Whether the index is in that range, and an index that equals it if so and is safe if not.

        What is computed at the safe index means nothing where the condition is false.
        """
        code = self._code
        if low <= index.low and index.high <= high:
            return code.constant(True, MASK), index
        if index.high < low or high < index.low:
            return code.constant(False, MASK), Index((), low)
        if len(index.terms) > 1:
            if index not in self._whole:
                self._whole[index] = Variable(
                    self.scalar(index), index.low, index.high, index.varies
                )
            index = index_of(self._whole[index])
        ((x, factor),), offset = index
        start, end = (low - offset, high - offset) if factor > 0 else (offset - high, offset - low)
        first, last = max(x.low, ceil_div(start, abs(factor))), min(x.high, end // abs(factor))
        if first > last:
            return code.constant(False, MASK), Index((), low)
        whole = x.unclamped or x
        condition, scalar = code.constant(True, MASK), whole.scalar
        if first > whole.low:
            condition, scalar = whole.scalar >= first, code.apply("maximum", scalar, first)
        if last < whole.high:
            condition, scalar = (
                condition & (whole.scalar <= last),
                code.apply("minimum", scalar, last),
            )
        clamped = Variable(scalar, first, last, x.varies, whole)
        clamped = self._clamped.setdefault((whole, first, last), clamped)
        return condition, Index(((clamped, factor),), offset)

    def _within(self, point: Point, window: Window) -> tuple[Scalar, Point] | None:
        """Whether the point is in the window, and where. It is None if it never is."""
        is_inside, found = self._code.constant(True, MASK), []
        for at, entry in zip(point, window, strict=True):
            span = entry if isinstance(entry, range) else range(entry, entry + 1)
            sign = -1 if span.step < 0 else 1
            steps, rest = self.divided(at.scaled(sign, -sign * span.start), abs(span.step))
            fits, steps = self.restricted(steps, 0, len(span) - 1)
            is_inside = is_inside & fits & self.restricted(rest, 0, 0)[0]
            if is_inside.equals(False):
                return None
            if isinstance(entry, range):
                found.append(steps if len(span) > 1 else ZERO)
        return is_inside, tuple(found)

    def looked_up(self, scalar: Scalar, length: int, varies: bool) -> Index:
        """An index that is data. It is clamped, since an idle thread may hold anything."""
        safe = scalar.clamped(0, length - 1).to(I4 if length < 2**31 else I8)
        made = Variable(safe, 0, length - 1, varies)
        return index_of(self._looked_up.setdefault((safe, varies), made))


def _dtype_for(index: Index) -> DType:
    reach = abs(index.offset) + sum([abs(n) * max(1, -x.low, x.high) for x, n in index.terms])
    return I4 if reach < 2**31 else I8
