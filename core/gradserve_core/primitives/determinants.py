"""Determinants. Their derivatives are cofactors, which are right at singular matrices too."""

import math
import operator
from collections.abc import Sequence
from functools import reduce
from itertools import combinations

import numpy as np

from gradserve_core.dtypes import TensorType, real_dtype
from gradserve_core.ir import Example, Primitive, Value, constant
from gradserve_core.primitives.elementwise import (
    absolute,
    convert,
    equal,
    exp,
    less,
    log,
    maximum,
    select,
    sign,
)
from gradserve_core.primitives.elementwise_rules import broadcast_shapes
from gradserve_core.primitives.factors import factoring_cost
from gradserve_core.primitives.index import concatenate, take, window_along
from gradserve_core.primitives.linalg import matmul
from gradserve_core.primitives.matrices import (
    above,
    adjoint,
    as_column,
    as_row,
    beside,
    block,
    diagonal,
    entries,
    example_matrices,
    identity,
    imaginary_part,
    inner_product,
    last_axes,
    real_part,
    transposed,
    zeros,
)
from gradserve_core.primitives.reduce import PROD, SUM
from gradserve_core.primitives.rules import batch_lanes, complexes, floats
from gradserve_core.primitives.scan import arange
from gradserve_core.primitives.shape import align_batch, broadcast, reshape, unbroadcast
from gradserve_core.primitives.solves import LU, PIVOTS, solve, solve_triangular, swap_rows
from gradserve_core.primitives.spectral import singular_triple


def _parity(a: Value) -> Value:
    """The determinant of the row swaps in a's LU factors, with a last axis of length 1."""
    is_in_place = equal(PIVOTS(a), arange(a.shape[-1]))
    return PROD(convert(is_in_place, a.dtype) * 2 - 1, axes=last_axes(is_in_place))


def _product(x: Value, of_the_others: bool = False) -> Value:
    """That of the last axis, or for each element that of the others, if none is 0.

    A partial product may leave float64's range, and a sum of logarithms is less accurate. So the
    plain product is taken where the two agree.
    """
    signs, logs = sign(x), log(absolute(x))
    plain, total_sign = (PROD(each, axes=last_axes(x)) for each in (x, signs))
    total_log = SUM(logs, axes=last_axes(x))
    if of_the_others:
        plain, total_sign, total_log = plain / x, total_sign / signs, total_log - logs
    safe = total_sign * convert(size := exp(total_log), x.dtype)
    return select(less(absolute(plain - safe), size * 1e-10), plain, safe)


def _determinant(a: Value) -> Value:
    # The selection turns -0.0 into 0.0.
    found = _product(diagonal(LU(a))) * _parity(a)
    return reshape(select(equal(found, 0), 0, found), a.shape[:-2])


def _log_determinant(a: Value, part: str) -> Value:
    pivots = diagonal(LU(a))
    if part == "sign":
        found = PROD(sign(pivots), axes=last_axes(pivots)) * _parity(a)
        return reshape(select(equal(found, 0), 0, found), a.shape[:-2])
    return reshape(SUM(log(absolute(pivots)), axes=last_axes(pivots)), a.shape[:-2])


def _log_determinant_jvp(
    tangents: Sequence[Value], out: Value, a: Value, part: str
) -> Value | None:
    if part == "sign" and a.dtype.kind != "c":
        return None
    ones = identity(a.shape[-1], a.shape[-1], a.dtype)
    change = inner_product(solve(a, ones, transposed=True, checks=False), tangents[0])
    return out * imaginary_part(change) if part == "sign" else real_part(change)


def _triangular_adjugate(u: Value) -> tuple[Value, Value]:
    """The adjugates and determinants of (count, n, n) upper triangles, with no division.

    The two halves of each diagonal go on as one stack, so there are about log2(n) rounds.
    """
    count, n, _ = u.shape
    if n == 1:
        return constant(u.shape, u.dtype, 1), u
    if n % 2:
        corner = beside(zeros(u, 1, n), constant((count, 1, 1), u.dtype, 1))
        found, determinants = _triangular_adjugate(above(beside(u, zeros(u, n, 1)), corner))
        return block(found, range(n), range(n)), determinants
    top, bottom = range(n // 2), range(n // 2, n)
    halves = _triangular_adjugate(concatenate([block(u, x, x) for x in (top, bottom)], 0))
    (first, first_determinant), (second, second_determinant) = (
        [take(each, window_along(each.shape, 0, places)) for each in halves]
        for places in (range(count), range(count, 2 * count))
    )
    corner = -matmul(matmul(first, block(u, top, bottom)), second)
    upper = beside(first * second_determinant, corner)
    lower = beside(zeros(u, n // 2, n // 2), second * first_determinant)
    return above(upper, lower), first_determinant * second_determinant


def _plain_cofactors(a: Value) -> Value:
    """From the LU factors. Each row of U is scaled to a pivot of 1, unless its pivot is 0."""
    lu, n = LU(a), a.shape[-1]
    scales = select(equal(pivots := diagonal(lu), 0), 1, pivots)
    scaled, _ = _triangular_adjugate(reshape(lu / as_column(scales), (a.size // n**2, n, n)))
    weights = _product(scales, of_the_others=True) * _parity(a)
    of_u = transposed(reshape(scaled, a.shape)) * as_column(weights)
    found = solve_triangular(lu, of_u, lower=True, unit=True, transposed=True)
    return swap_rows(PIVOTS(a), found, reverse=True)


def _adjugate_derivative(values: Value, directions: Sequence[Value]) -> Value:
    """That of the diagonal matrix with these values, none 0, divided by its determinant.

    Differentiating `b @ adj(b) = det(b) * I` gives it for each set of directions from smaller sets.
    """
    n, places = values.shape[-1], range(len(directions))
    ones, inverses = identity(n, n, values.dtype), as_column(1 / values)
    found: dict[frozenset[int], Value] = {frozenset(): ones * inverses}
    for size in range(1, len(directions) + 1):
        for chosen in map(frozenset, combinations(places, size)):
            terms = [matmul(directions[j], found[chosen - {j}]) for j in sorted(chosen)]
            trace = as_column(SUM(diagonal(terms[0]), axes=last_axes(terms[0], 2)[:1]))
            found[chosen] = (trace * ones - reduce(operator.add, terms)) * inverses
    return found[frozenset(places)]


def _cofactors(a: Value, *directions: Value) -> Value:
    """The derivative of order k is worked out where a is diagonal, between its singular vectors.

    Only the k + 1 smallest singular values can be 0 without its vanishing. It is a polynomial in a
    shift of those, so it is interpolated from shifts that keep them all away from 0.
    """
    n, order = a.shape[-1], len(directions)
    if n <= order:
        return constant(*_cofactors_type(a, *directions), 0)
    if not directions:
        return _plain_cofactors(a)
    u, values, v = singular_triple(a)
    large = entries(values, range(count := n - order - 1))
    small = constant((*a.shape[:-2], order + 1), values.dtype, 0)
    unit = constant((), values.dtype, 1)
    if count:
        unit = select(equal(least := entries(large, range(count - 1, count)), 0), 1, least)
        small = entries(values, range(count, n)) / unit
    turned = [matmul(matmul(adjoint(u), each), v) for each in directions]
    shifts, terms = [(-1) ** node * (2 + node // 2) for node in range(order + 2)], []
    for shift in shifts:
        weight = math.prod(other / (other - shift) for other in shifts if other != shift)
        shifted = convert(beside(maximum(large / unit, 1), small + shift), a.dtype)
        scale = convert(PROD(small + shift, axes=last_axes(small)) * weight, a.dtype)
        terms.append(_adjugate_derivative(shifted, turned) * as_row(scale))
    scale = convert(_product(large), a.dtype) * as_column(DETERMINANT(matmul(u, adjoint(v))))
    return transposed(matmul(matmul(v, reduce(operator.add, terms)), adjoint(u))) * as_row(scale)


def _cofactors_type(a: Value, *directions: Value) -> TensorType:
    return TensorType(broadcast_shapes(a.shape, *(each.shape for each in directions)), a.dtype)


def _cofactors_jvp(tangents: Sequence[Value | None], out: Value, *operands: Value) -> Value:
    terms = [
        COFACTORS(*operands[:place], t, *operands[place + 1 :])
        if place
        else COFACTORS(*operands, t)
        for place, t in enumerate(tangents)
        if t
    ]
    return reduce(operator.add, [broadcast(each, out.shape) for each in terms])


def _cofactors_transpose(g: Value, is_linear: list[bool], *operands: Value) -> list[Value]:
    """A derivative of the determinant is symmetric in its directions, of which g is one."""
    place = is_linear.index(True)
    found = COFACTORS(*operands[:place], g, *operands[place + 1 :])
    return [unbroadcast(found, operands[place].shape)]


def _cofactors_batch(size: int, is_batched: list[bool], *operands: Value) -> Value:
    pairs = list(zip(operands, is_batched, strict=True))
    rank = max(len(each.shape) - flag for each, flag in pairs)
    return COFACTORS(*[align_batch(each, rank) if flag else each for each, flag in pairs])


_SHUFFLED = example_matrices(3, 3, is_complex=True)[:, [1, 0, 2]]
_OF_RANK_TWO = np.array([[1.0, 2, 3], [2, 4, 6], [1, 0, 1]])

DETERMINANT: Primitive = Primitive(
    name="determinant",
    type_rule=lambda a: TensorType(a.shape[:-2], a.dtype),
    jvp=lambda tangents, out, a: inner_product(COFACTORS(a), tangents[0]),
    definition=_determinant,
    batch=batch_lanes("determinant"),
    cost=factoring_cost,
    examples=[Example([_SHUFFLED]), Example([_OF_RANK_TWO])],
)
# The determinant's gradient, differentiated once more in each direction. The stacks broadcast.
COFACTORS: Primitive = Primitive(
    name="cofactors",
    type_rule=_cofactors_type,
    jvp=_cofactors_jvp,
    transpose=_cofactors_transpose,
    definition=_cofactors,
    batch=_cofactors_batch,
    cost=factoring_cost,
    examples=[Example([floats(1, 1)]), Example([_SHUFFLED / 4, complexes(3, 3)])],
)
# Its `part` is "sign", or "log" for the logarithm of the absolute value.
LOG_DETERMINANT = Primitive(
    name="log_determinant",
    type_rule=lambda a, part: TensorType(
        a.shape[:-2], a.dtype if part == "sign" else real_dtype(a.dtype)
    ),
    jvp=_log_determinant_jvp,
    definition=_log_determinant,
    batch=batch_lanes("log_determinant"),
    cost=factoring_cost,
    examples=[Example([_SHUFFLED], {"part": part}) for part in ("sign", "log")],
)
