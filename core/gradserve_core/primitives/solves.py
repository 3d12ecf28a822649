"""Linear systems, and the Cholesky and LU factors that solve them.

A matrix and its right-hand sides have the same stack here. `solve` and the like broadcast.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np

from gradserve_core.dtypes import TensorType
from gradserve_core.ir import Example, Primitive, Value
from gradserve_core.primitives.elementwise import conjugated, convert
from gradserve_core.primitives.factors import factoring_cost, factors
from gradserve_core.primitives.index import INDEX
from gradserve_core.primitives.linalg import FUSED_PER_UNIT, matmul
from gradserve_core.primitives.matrices import (
    example_matrices,
    hermitian,
    identity,
    on_columns,
    only_diagonal,
    triangle,
)
from gradserve_core.primitives.matrices import transposed as transposed_matrices
from gradserve_core.primitives.rules import batch_lanes, complexes, flat, floats, like_first


def solve(a: Value, b: Value, transposed: bool = False, checks: bool = True) -> Value:
    """With `checks` a singular matrix is an error, and without it gives infinities and NaNs."""
    return on_columns(lambda x: SOLVE(a, x, transposed=transposed, checks=checks), a.shape[:-2], b)


def solve_triangular(
    a: Value,
    b: Value,
    lower: bool,
    unit: bool = False,
    transposed: bool = False,
    checks: bool = False,
) -> Value:
    """It reads one triangle of a. With `unit` it takes the diagonal to be ones."""
    params = {"lower": lower, "unit": unit, "transposed": transposed, "checks": checks}
    return on_columns(lambda x: TRIANGULAR_SOLVE(a, x, **params), a.shape[:-2], b)


def divide_by_upper(b: Value, u: Value) -> Value:
    """b times the inverse of u's upper triangle."""
    found = solve_triangular(u, transposed_matrices(b), lower=False, transposed=True)
    return transposed_matrices(found)


def swap_rows(pivots: Value, b: Value, reverse: bool = False) -> Value:
    return on_columns(lambda x: SWAP_ROWS(pivots, x, reverse=reverse), pivots.shape[:-1], b)


def lu_solve(lu: Value, pivots: Value, b: Value, transposed: bool, checks: bool) -> Value:
    if transposed:
        b = solve_triangular(lu, b, lower=False, transposed=True, checks=checks)
        return swap_rows(pivots, solve_triangular(lu, b, True, True, transposed=True), reverse=True)
    b = solve_triangular(lu, swap_rows(pivots, b), lower=True, unit=True)
    return solve_triangular(lu, b, lower=False, checks=checks)


def _like_second(a: Value, b: Value, **params: Any) -> TensorType:
    return like_first(b)


def _solving_cost(a: Value, b: Value, **params: Any) -> int:
    return a.size * b.shape[-1] // FUSED_PER_UNIT


def _changed_sides(da: Value | None, db: Value | None, x: Value, transposed: bool) -> Value:
    """The right-hand sides whose solution is x's tangent."""
    if not da:
        assert db
        return db
    change = matmul(transposed_matrices(da) if transposed else da, x)
    return db - change if db else -change


def _triangular_jvp(
    tangents: Sequence[Value | None], out: Value, a: Value, b: Value, **params: bool
) -> Value:
    da = tangents[0] and triangle(tangents[0], params["lower"], params["unit"])
    return TRIANGULAR_SOLVE(a, _changed_sides(da, tangents[1], out, params["transposed"]), **params)


def _cholesky_jvp(tangents: Sequence[Value], out: Value, a: Value) -> Value:
    half = solve_triangular(out, hermitian(tangents[0]), lower=True)
    whitened = conjugated(divide_by_upper(conjugated(half), transposed_matrices(out)))
    return triangle(matmul(out, triangle(whitened, True) - only_diagonal(whitened) * 0.5), True)


def _lu_jvp(tangents: Sequence[Value], out: Value, a: Value) -> Value:
    swapped, n = swap_rows(PIVOTS(a), tangents[0]), a.shape[-1]
    x = divide_by_upper(solve_triangular(out, swapped, lower=True, unit=True), out)
    lower = triangle(out, lower=True, strict=True) + identity(n, n, a.dtype)
    of_lower = matmul(lower, triangle(x, lower=True, strict=True))
    return of_lower + matmul(triangle(x, lower=False), triangle(out, lower=False))


_REAL, _COMPLEX = example_matrices(3, 3), example_matrices(3, 3, is_complex=True)
# Its rows are out of order, so that it needs pivots.
_SHUFFLED = _COMPLEX[:, [1, 2, 0]]

TRIANGULAR_SOLVE: Primitive = Primitive(
    name="triangular_solve",
    type_rule=_like_second,
    linear=[1],
    jvp=_triangular_jvp,
    transpose=lambda g, is_linear, a, b, **params: [
        TRIANGULAR_SOLVE(a, g, **params | {"transposed": not params["transposed"]})
    ],
    batch=lambda size, is_batched, a, b, **params: solve_triangular(a, b, **params),
    cost=_solving_cost,
    examples=[
        Example([a, b], {"lower": flag, "unit": flag, "transposed": False, "checks": True})
        for a, b, flag in [(_REAL, floats(2, 3, 1), True), (_COMPLEX, complexes(2, 3, 2), False)]
    ],
)
# Swaps row i with row pivots[i], for each i in turn, as LAPACK does.
SWAP_ROWS: Primitive = Primitive(
    name="swap_rows",
    type_rule=_like_second,
    linear=[1],
    transpose=lambda g, is_linear, pivots, b, reverse: [SWAP_ROWS(pivots, g, reverse=not reverse)],
    batch=lambda size, is_batched, pivots, b, reverse: swap_rows(pivots, b, reverse),
    examples=[Example([np.array([2, 2, 2]), floats(3, 2)], {"reverse": False})],
)
# The lower factor, from the lower triangle.
CHOLESKY = Primitive(
    name="cholesky",
    type_rule=like_first,
    jvp=_cholesky_jvp,
    batch=batch_lanes("cholesky"),
    cost=factoring_cost,
    examples=[Example([_REAL]), Example([_COMPLEX])],
)
# Both triangular factors in one matrix, without the lower one's diagonal of ones.
LU = Primitive(
    name="lu",
    type_rule=like_first,
    jvp=_lu_jvp,
    definition=lambda a: factors(a, "lu")["lu"],
    batch=batch_lanes("lu"),
    cost=factoring_cost,
    examples=[Example([_SHUFFLED])],
)
PIVOTS = Primitive(
    name="pivots",
    type_rule=lambda a: TensorType(a.shape[:-1], INDEX),
    jvp=flat,
    definition=lambda a: convert(convert(factors(a, "lu")["pivots"], np.dtype("f8")), INDEX),
    batch=batch_lanes("pivots"),
    examples=[Example([_SHUFFLED])],
)
# Its derivatives are solves with the same matrix, so they all share its factors.
SOLVE: Primitive = Primitive(
    name="solve",
    type_rule=_like_second,
    linear=[1],
    jvp=lambda tangents, out, a, b, **params: SOLVE(
        a, _changed_sides(tangents[0], tangents[1], out, params["transposed"]), **params
    ),
    transpose=lambda g, is_linear, a, b, transposed, checks: [
        SOLVE(a, g, transposed=not transposed, checks=checks)
    ],
    definition=lambda a, b, **params: lu_solve(LU(a), PIVOTS(a), b, **params),
    batch=lambda size, is_batched, a, b, **params: solve(a, b, **params),
    cost=lambda a, b, **params: factoring_cost(a) + _solving_cost(a, b),
    examples=[Example([_SHUFFLED, complexes(2, 3, 2)], {"transposed": False, "checks": True})],
)
