"""np.linalg's solves and factorisations, as steps."""

import math
import operator
from collections.abc import Callable
from functools import cache
from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_tuple

from gradserve.tracing.inference import result_types
from gradserve.tracing.rules.products import conjugated, in_dtype, matmul, permuted, reshaped
from gradserve.tracing.steps import lift, rule_for, step
from gradserve.tracing.values import Traced
from gradserve_core.dtypes import DType, has_gradient, promote, real_dtype
from gradserve_core.errors import TraceError

DOUBLE = np.dtype("f8")
_NOT_GIVEN: Any = object()


def matrices(title: str, a: Any, is_square: bool = True) -> Traced:
    x = lift(a)
    if x.ndim < 2 or (is_square and x.shape[-1] != x.shape[-2]):
        wanted = f"a {'square ' * is_square}matrix or a stack of them"
        raise np.linalg.LinAlgError(f"{title} takes {wanted}, not shape {x.shape}")
    return x


def results(op: str, x: Traced, *fields: str, **options: Any) -> list[Traced]:
    """Those of a step with several. `fields` names all but the first."""
    first, types = step(op, {"x": x}, **options), result_types(op, {"x": x}, options)
    pairs = zip(fields, types[1:], strict=True)
    return [first, *(Traced(x.recorder, f"{first.name}.{field}", *each) for field, each in pairs)]


def floating_dtype(*values: Traced) -> DType:
    return promote(*(x.dtype if has_gradient(x.dtype) else DOUBLE for x in values))


def in_double(x: Traced) -> Traced:
    return in_dtype(x, promote(x.dtype, DOUBLE))


def transposed(x: Traced) -> Traced:
    return permuted(x, [*range(x.ndim - 2), x.ndim - 1, x.ndim - 2])


def from_triangle(x: Traced, lower: bool, conjugates: bool = True) -> Any:
    """The Hermitian or symmetric matrix that has that triangle of x."""
    places = lift(np.arange(x.shape[-1]))
    is_read = places < places[:, None] if lower else places > places[:, None]
    if not conjugates or x.dtype.kind != "c":
        return np.where(is_read, x, transposed(x))
    mirrored = np.where(places == places[:, None], np.real(x), conjugated(transposed(x)))
    return np.where(is_read, x, mirrored)


def identity(n: int, dtype: DType) -> Traced:
    """It is made on the server, so that only its side crosses the wire."""
    places = lift(np.arange(n))
    return in_dtype(places == places[:, None], dtype)


@cache
def _result_type(function: Callable[..., Any]) -> Any:
    """NumPy does not export its named tuples."""
    return type(function(np.eye(1)))


@rule_for(np.linalg.solve)
def solve(a: Any, b: Any) -> Traced:
    return step("solve", {"x": matrices("np.linalg.solve", a), "y": lift(b)})


@rule_for(np.linalg.inv)
def inv(a: Any) -> Traced:
    return step("inv", {"x": matrices("np.linalg.inv", a)})


@rule_for(np.linalg.det)
def _det(a: Any) -> Traced:
    return step("det", {"x": matrices("np.linalg.det", a)})


@rule_for(np.linalg.slogdet)
def slogdet(a: Any) -> Any:
    found = results("slogdet", matrices("np.linalg.slogdet", a), "logabsdet")
    return _result_type(np.linalg.slogdet)(*found)


@rule_for(np.linalg.cholesky)
def _cholesky(a: Any, /, *, upper: bool = False) -> Traced:
    return step("cholesky", {"x": matrices("np.linalg.cholesky", a)}, upper=bool(upper))


@rule_for(np.linalg.qr)
def _qr(a: Any, mode: str = "reduced") -> Any:
    if mode not in ("reduced", "complete", "r"):
        detail = f"np.linalg.qr cannot be traced with mode={mode!r}"
        raise TraceError(f"{detail}; use 'reduced', 'complete' or 'r'")
    x = matrices("np.linalg.qr", a, is_square=False)
    q, r = results("qr", x, "r", complete=mode == "complete")
    return r if mode == "r" else _result_type(np.linalg.qr)(q, r)


def _eigenpairs(title: str, a: Any, triangle: str) -> list[Traced]:
    if triangle.upper() not in ("L", "U"):
        raise ValueError("UPLO argument must be 'L' or 'U'")
    return results("eigh", matrices(title, a), "vectors", upper=triangle.upper() == "U")


@rule_for(np.linalg.eigh)
def _eigh(a: Any, UPLO: str = "L") -> Any:  # noqa: N803
    return _result_type(np.linalg.eigh)(*_eigenpairs("np.linalg.eigh", a, UPLO))


@rule_for(np.linalg.eigvalsh)
def _eigvalsh(a: Any, UPLO: str = "L") -> Traced:  # noqa: N803
    return _eigenpairs("np.linalg.eigvalsh", a, UPLO)[0]


def _as_read(title: str, a: Any, hermitian: bool) -> Any:
    x = matrices(title, a, is_square=bool(hermitian))
    return from_triangle(x, lower=True) if hermitian else x


def singular_values(x: Traced) -> Traced:
    return results("svd", x, "s", "vh")[1]


@rule_for(np.linalg.svd)
def _svd(
    a: Any, full_matrices: bool = True, compute_uv: bool = True, hermitian: bool = False
) -> Any:
    x = _as_read("np.linalg.svd", a, hermitian)
    if not compute_uv:
        return singular_values(x)
    found = results("svd", x, "s", "vh", full_matrices=bool(full_matrices))
    return _result_type(np.linalg.svd)(*found)


@rule_for(np.linalg.svdvals)
def _svdvals(x: Any, /) -> Traced:
    return singular_values(matrices("np.linalg.svdvals", x, is_square=False))


def pseudoinverse(x: Traced, rcond: Any) -> Traced:
    return step("pinv", {"x": x, "rcond": rcond if type(rcond) is float else lift(rcond)})


def rounding_tolerance(x: Traced) -> float:
    """The share of the largest singular value that rounding x's elements may account for."""
    dtype = real_dtype(floating_dtype(x))
    return max(x.shape[-2:]) * float(np.spacing(np.ones((), dtype)))


@rule_for(np.linalg.pinv)
def _pinv(a: Any, rcond: Any = None, hermitian: bool = False, *, rtol: Any = _NOT_GIVEN) -> Traced:
    x = _as_read("np.linalg.pinv", a, hermitian)
    if rtol is not _NOT_GIVEN:
        if rcond is not None:
            raise ValueError("`rtol` and `rcond` can't be both set.")
        rcond = rounding_tolerance(x) if rtol is None else rtol
    return step("pinv", {"x": x}) if rcond is None else pseudoinverse(x, rcond)


@rule_for(np.linalg.matrix_rank)
def _matrix_rank(A: Any, tol: Any = None, hermitian: bool = False, *, rtol: Any = None) -> Any:  # noqa: N803
    if tol is not None and rtol is not None:
        raise ValueError("`tol` and `rtol` can't be both set.")
    if np.ndim(A) < 2:
        return np.minimum(np.sum(lift(A) != 0), 1)
    values = singular_values(x := _as_read("np.linalg.matrix_rank", A, hermitian))
    if tol is not None:
        return np.sum(values > lift(tol)[..., None], -1)
    share = rounding_tolerance(x) if rtol is None else lift(rtol)[..., None]
    return np.sum(values > values[..., :1] * share, -1)


def least_squares(title: str, a: Any, b: Any, rcond: Any) -> tuple[Any, Any, Any, Any]:
    """The solution, each column's sum of squared residuals, the rank and the singular values.

    A shape cannot depend on the rank, so a tall matrix has those sums even if its rank is short.
    """
    a, b = lift(a), lift(b)
    if a.ndim != 2 or b.ndim not in (1, 2) or len(a) != len(b):
        detail = f"{title} takes a matrix, and a vector or a matrix with as many rows"
        raise np.linalg.LinAlgError(f"{detail}, not shapes {a.shape} and {b.shape}")
    dtype, (m, n) = floating_dtype(a, b), a.shape
    a, b = in_double(a), in_double(b)
    inverse, values = pseudoinverse(a, rcond), singular_values(a)
    rough = matmul(inverse, b)
    # This adds 0 but for rounding, and keeps the residuals small even if a is nearly singular.
    x = rough + matmul(inverse, b - matmul(a, rough))
    left = b - matmul(a, x)
    squares = np.sum(np.real(left * conjugated(left)), 0) if m > n else lift(np.zeros(0))
    rank = np.sum(values > values[:1] * rcond)
    real = real_dtype(dtype)
    return in_dtype(x, dtype), in_dtype(squares, real), rank, in_dtype(values, real)


def least_squares_cutoff(rcond: Any) -> Any:
    """To LAPACK, a number that is not between 0 and 1 means float64's rounding error."""
    if isinstance(rcond, Traced):
        return np.where((rcond > 0) & (rcond < 1), rcond, 2.0**-53)
    return float(rcond) if 0 < rcond < 1 else 2.0**-53


@rule_for(np.linalg.lstsq)
def _lstsq(a: Any, b: Any, rcond: Any = None) -> tuple[Any, ...]:
    rcond = max(np.shape(a), default=1) * 2.0**-52 if rcond is None else rcond
    x, squares, rank, values = least_squares("np.linalg.lstsq", a, b, least_squares_cutoff(rcond))
    return x, reshaped(squares, [squares.size]), in_dtype(rank, np.dtype("i4")), values


@rule_for(np.linalg.matrix_power)
def _matrix_power(a: Any, n: Any) -> Any:
    x, n = matrices("np.linalg.matrix_power", a), operator.index(n)
    if n == 0:
        return np.broadcast_to(identity(x.shape[-1], x.dtype), x.shape).copy()
    base = result = inv(x) if n < 0 else x
    for digit in bin(abs(n))[3:]:
        result = matmul(result, result)
        result = matmul(result, base) if digit == "1" else result
    return result


def _as_square(title: str, x: Traced, row_axes: int) -> Traced:
    rows, columns = math.prod(x.shape[:row_axes]), math.prod(x.shape[row_axes:])
    if rows != columns:
        detail = f"the first {row_axes} axes of shape {x.shape} must be as large as the others"
        raise np.linalg.LinAlgError(f"{title}: {detail}")
    return reshaped(x, (rows, columns))


@rule_for(np.linalg.tensorsolve)
def _tensorsolve(a: Any, b: Any, axes: Any = None) -> Traced:
    a, b = lift(a), lift(b)
    last = () if axes is None else normalize_axis_tuple(axes, a.ndim)
    a = permuted(a, [*(axis for axis in range(a.ndim) if axis not in last), *last])
    found = solve(_as_square("np.linalg.tensorsolve", a, b.ndim), reshaped(b, [b.size]))
    return reshaped(found, a.shape[b.ndim :]).as_array()


@rule_for(np.linalg.tensorinv)
def _tensorinv(a: Any, ind: int = 2) -> Traced:
    if ind <= 0:
        raise ValueError("Invalid ind argument.")
    x = lift(a)
    return reshaped(inv(_as_square("np.linalg.tensorinv", x, ind)), x.shape[ind:] + x.shape[:ind])
