"""The QR factors of a tall or square matrix, with the signs of LAPACK's Householder reflections."""

from collections.abc import Sequence

from gradserve_core.dtypes import TensorType
from gradserve_core.errors import TooLargeError
from gradserve_core.ir import Example, Primitive, Value
from gradserve_core.primitives.elementwise import not_equal, select, sign
from gradserve_core.primitives.factors import MOST_ROWS, factoring_cost, factors
from gradserve_core.primitives.linalg import matmul
from gradserve_core.primitives.matrices import (
    adjoint,
    as_row,
    beside,
    block,
    diagonal,
    entries,
    example_matrices,
    identity,
    imaginary_part,
    only_diagonal,
    triangle,
    where_defined,
    zeros,
)
from gradserve_core.primitives.reduce import PROD
from gradserve_core.primitives.rules import batch_lanes
from gradserve_core.primitives.solves import LU, divide_by_upper, solve


def _type(a: Value, part: str, complete: bool) -> TensorType:
    *stack, m, n = a.shape
    shape = (n, n) if part == "r" else (m, m if complete else n)
    return TensorType((*stack, *shape), a.dtype)


def _definition(a: Value, part: str, complete: bool) -> Value:
    """Columns of zeros add no reflection, so a matrix padded to a square has the complete Q."""
    m, n = a.shape[-2:]
    if complete and m > (most := MOST_ROWS["qr"]):
        detail = f"a complete Q or U may have {most:,} rows at most, not {m:,}"
        raise TooLargeError(f"{detail}; use qr's reduced mode, or svd's full_matrices=False")
    found = factors(beside(a, zeros(a, m, m - n)) if complete else a, "qr")[part]
    return block(found, range(n), range(n)) if part == "r" else found


def _jvp(tangents: Sequence[Value], out: Value, a: Value, part: str, complete: bool) -> Value:
    m, n = a.shape[-2:]
    q, r = entries(QR(a, part="q", complete=complete), range(n)), QR(a, part="r", complete=complete)
    scaled = divide_by_upper(tangents[0], r)
    x = matmul(adjoint(q), scaled)
    # x is the sum of Q's turn, which is skew, and of R's change, which has a real diagonal.
    below = triangle(x, lower=True, strict=True)
    change = triangle(x + adjoint(below), lower=False)
    if a.dtype.kind == "c":
        change = change - only_diagonal(imaginary_part(x))
    if part == "r":
        return triangle(matmul(change, r), lower=False)
    dq = scaled - matmul(q, change)
    return beside(dq, _complement_tangent(q, dq)) if complete and m > n else dq


def _complement_tangent(q: Value, dq: Value) -> Value:
    """That of the columns which complete Q.

    The reflections differ from the identity by a matrix of rank n. So with `w = q - I`, whose top
    square is w1 and whose rest is w2, those columns are `I + w @ inv(w1^H) @ w2^H`.
    """
    m, n = q.shape[-2:]
    w = q - identity(m, n, q.dtype)
    w1, w2, dw1, dw2 = (
        adjoint(block(each, rows, range(n))) for each in (w, dq) for rows in (range(n), range(n, m))
    )
    # w1 is singular where LAPACK leaves a reflection out, and there those columns jump.
    is_smooth = as_row(not_equal(PROD(sign(diagonal(LU(w1))), axes=(len(q.shape) - 2,)), 0))
    w1 = select(is_smooth, w1, identity(n, n, q.dtype))
    z = solve(w1, w2, checks=False)
    found = matmul(dq, z) + matmul(w, solve(w1, dw2 - matmul(dw1, z), checks=False))
    return where_defined(found, is_smooth)


# Its `part` is "q" or "r", which is square even if Q is `complete`.
QR: Primitive = Primitive(
    name="qr",
    type_rule=_type,
    jvp=_jvp,
    definition=_definition,
    batch=batch_lanes("qr"),
    cost=factoring_cost,
    examples=[
        Example([example_matrices(4, 2, is_complex=True)], {"part": "q", "complete": True}),
        Example([example_matrices(3, 3)], {"part": "r", "complete": False}),
    ],
)
