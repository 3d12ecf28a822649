"""Linear systems and factorisations as steps. Each takes stacks of matrices, which broadcast.

As in NumPy, they compute in float64 or complex128, and round their results once.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from gradserve_core.checks import check_flag
from gradserve_core.dtypes import DType, has_gradient, promote, real_dtype
from gradserve_core.errors import InvalidArgumentError
from gradserve_core.ir import Value, constant
from gradserve_core.primitives import solves
from gradserve_core.primitives.determinants import DETERMINANT, LOG_DETERMINANT
from gradserve_core.primitives.elementwise import convert
from gradserve_core.primitives.factors import check_factorable
from gradserve_core.primitives.index import INDEX
from gradserve_core.primitives.linalg import matmul
from gradserve_core.primitives.matrices import (
    above,
    adjoint,
    as_column,
    beside,
    entries,
    identity,
    zeros,
)
from gradserve_core.primitives.orthogonal import QR
from gradserve_core.primitives.pseudoinverse import PSEUDOINVERSE
from gradserve_core.primitives.shape import broadcast, reshape
from gradserve_core.primitives.spectral import EIGH, singular_triple
from gradserve_core.steps.operands import check_broadcast, check_real, in_dtype

_DOUBLE = np.dtype("f8")


class SignAndLog(NamedTuple):
    sign: Value
    logabsdet: Value


class LuFactors(NamedTuple):
    lu: Value
    pivots: Value


class QrFactors(NamedTuple):
    q: Value
    r: Value


class Eigenpairs(NamedTuple):
    values: Value
    vectors: Value


class SvdFactors(NamedTuple):
    u: Value
    s: Value
    vh: Value


def _widened(*operands: Value) -> tuple[list[Value], DType]:
    """The operands as they are computed with, and the results' dtype."""
    dtype = promote(*(x.dtype if has_gradient(x.dtype) else _DOUBLE for x in operands))
    return [in_dtype(x, promote(dtype, _DOUBLE)) for x in operands], dtype


def _check_matrices(x: Value, method: str | None = None, is_square: bool = True) -> None:
    if len(x.shape) < 2 or (is_square and x.shape[-1] != x.shape[-2]):
        wanted = f"a {'square ' * is_square}matrix or a stack of them"
        raise InvalidArgumentError(f"x has shape {list(x.shape)}, but must be {wanted}", "x")
    if method:
        check_factorable(method, *x.shape[-2:])


def _matrices(x: Value, method: str | None = None, is_square: bool = True) -> tuple[Value, DType]:
    _check_matrices(x, method, is_square)
    (a,), dtype = _widened(x)
    return a, dtype


def _solved(x: Value, y: Value, solver: Callable[[Value, Value], Value]) -> Value:
    """y is one vector if it has one axis, and otherwise a stack of matrices."""
    if not y.shape or y.shape[-2:][0] != x.shape[-1]:
        detail = f"y has shape {list(y.shape)}, but must have {x.shape[-1]} rows, as x has"
        raise InvalidArgumentError(f"{detail}; write a stack of vectors as y[..., None]", "y")
    check_broadcast(x.shape[:-2], y.shape[:-2])
    (a, b), dtype = _widened(x, y)
    if len(b.shape) > 1:
        return convert(solver(a, b), dtype)
    return convert(reshape(solver(a, as_column(b)), a.shape[:-1]), dtype)


def solve(x: Value, y: Value) -> Value:
    _check_matrices(x, "lu")
    return _solved(x, y, solves.solve)


def solve_triangular(
    x: Value, y: Value, lower: bool = False, unit_diagonal: bool = False, transpose: bool = False
) -> Value:
    _check_matrices(x)
    flags = check_flag("lower", lower), check_flag("unit_diagonal", unit_diagonal)
    transposed, checks = check_flag("transpose", transpose), not unit_diagonal
    return _solved(x, y, lambda a, b: solves.solve_triangular(a, b, *flags, transposed, checks))


def lu_factor(x: Value) -> LuFactors:
    a, dtype = _matrices(x, "lu")
    return LuFactors(convert(solves.LU(a), dtype), convert(solves.PIVOTS(a), np.dtype("i4")))


def lu_solve(x: Value, pivots: Value, y: Value, transpose: bool = False) -> Value:
    _check_matrices(x)
    if pivots.dtype.kind not in "iu" or pivots.shape != x.shape[:-1]:
        detail = f"pivots must be integers of shape {list(x.shape[:-1])}, as lu_factor gives"
        raise InvalidArgumentError(detail, "pivots")
    swaps, transposed = convert(pivots, INDEX), check_flag("transpose", transpose)
    return _solved(x, y, lambda a, b: solves.lu_solve(a, swaps, b, transposed, checks=True))


def cholesky(x: Value, upper: bool = False) -> Value:
    a, dtype = _matrices(x)
    if check_flag("upper", upper):
        return convert(adjoint(solves.CHOLESKY(adjoint(a))), dtype)
    return convert(solves.CHOLESKY(a), dtype)


def det(x: Value) -> Value:
    a, dtype = _matrices(x, "lu")
    return convert(DETERMINANT(a), dtype)


def slogdet(x: Value) -> SignAndLog:
    a, dtype = _matrices(x, "lu")
    sign, log = (LOG_DETERMINANT(a, part=part) for part in ("sign", "log"))
    return SignAndLog(convert(sign, dtype), convert(log, real_dtype(dtype)))


def qr(x: Value, complete: bool = False) -> QrFactors:
    a, dtype = _matrices(x, "qr", is_square=False)
    m, n = a.shape[-2:]
    complete = check_flag("complete", complete) and m > n
    q, r = (QR(entries(a, range(min(m, n))), part=part, complete=complete) for part in "qr")
    if n > m:
        r = beside(r, matmul(adjoint(q), entries(a, range(m, n))))
    return QrFactors(convert(q, dtype), convert(above(r, zeros(r, (m - n) * complete, n)), dtype))


def eigh(x: Value, upper: bool = False) -> Eigenpairs:
    a, dtype = _matrices(x, "eigh")
    a = adjoint(a) if check_flag("upper", upper) else a
    values, vectors = (EIGH(a, part=part) for part in ("values", "vectors"))
    return Eigenpairs(convert(values, real_dtype(dtype)), convert(vectors, dtype))


def svd(x: Value, full_matrices: bool = False) -> SvdFactors:
    a, dtype = _matrices(x, "svd", is_square=False)
    is_wide = a.shape[-2] < a.shape[-1]
    u, values, v = singular_triple(adjoint(a) if is_wide else a)
    m, n = u.shape[-2:]
    if check_flag("full_matrices", full_matrices) and m > n:
        u = beside(u, entries(QR(u, part="q", complete=True), range(n, m)))
    u, v = (convert(each, dtype) for each in ((v, u) if is_wide else (u, v)))
    return SvdFactors(u, convert(values, real_dtype(dtype)), adjoint(v))


def pinv(x: Value, rcond: Value | None = None) -> Value:
    """Singular values up to rcond times the largest count as 0. The default is NumPy's, 1e-15."""
    a, dtype = _matrices(x, "svd", is_square=False)
    *stack, m, n = a.shape
    if rcond:
        check_real(rcond)
        if check_broadcast(rcond.shape, tuple(stack)) != tuple(stack):
            detail = f"rcond's shape {list(rcond.shape)} does not broadcast to the stack's {stack}"
            raise InvalidArgumentError(detail, "rcond")
    if not a.size:
        return constant((*stack, n, m), dtype, 0)
    cutoff = broadcast(in_dtype(rcond, _DOUBLE) if rcond else constant((), _DOUBLE, 1e-15), stack)
    found = PSEUDOINVERSE(adjoint(a) if m < n else a, cutoff, truncates=bool(rcond))
    return convert(adjoint(found) if m < n else found, dtype)


def inv(x: Value) -> Value:
    a, dtype = _matrices(x, "lu")
    return convert(solves.solve(a, identity(a.shape[-1], a.shape[-1], a.dtype)), dtype)


STEPS: dict[str, Callable[..., Any]] = {
    step.__name__: step
    for step in (
        *(solve, solve_triangular, lu_factor, lu_solve, inv, pinv),
        *(cholesky, det, slogdet, qr, eigh, svd),
    )
}
