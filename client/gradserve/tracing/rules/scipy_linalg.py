"""scipy.linalg's solves and factorisations, as steps.

The `overwrite_*` arguments only allow SciPy to reuse memory, and `lwork` and the drivers only
choose how it gets the same result. A NaN reaches the result, as with `check_finite=False`.
"""

from typing import Any

import numpy as np

from gradserve.tracing.rules import linalg, norms
from gradserve.tracing.rules.linalg import from_triangle, in_double, matrices, results, transposed
from gradserve.tracing.rules.products import conjugated, in_dtype, matmul, reshaped
from gradserve.tracing.steps import lift, rule_for, step
from gradserve.tracing.values import Traced
from gradserve_core.dtypes import real_dtype
from gradserve_core.errors import TraceError

_BANDS = {"diagonal": 0, "tridiagonal": 1}


def _square(name: str, a: Any) -> Traced:
    return matrices(f"scipy.linalg.{name}", a)


def _rectangular(name: str, a: Any) -> Traced:
    return matrices(f"scipy.linalg.{name}", a, is_square=False)


def _transposition(x: Traced, trans: Any) -> tuple[Traced, bool]:
    """The matrix to solve with, and whether to transpose it."""
    if trans not in (0, 1, 2, "N", "T", "C"):
        raise ValueError(f"trans must be 0, 1, 2, 'N', 'T' or 'C', not {trans!r}")
    return conjugated(x) if trans in (2, "C") else x, trans not in (0, "N")


@rule_for("scipy.linalg.solve_triangular")
def _solve_triangular(
    a: Any,
    b: Any,
    trans: Any = 0,
    lower: bool = False,
    unit_diagonal: bool = False,
    overwrite_b: bool = False,
    check_finite: bool = True,
) -> Traced:
    x, transpose = _transposition(_square("solve_triangular", a), trans)
    options = {"lower": bool(lower), "unit_diagonal": bool(unit_diagonal), "transpose": transpose}
    return step("solve_triangular", {"x": x, "y": lift(b)}, **options)


@rule_for("scipy.linalg.cholesky")
def _cholesky(
    a: Any, lower: bool = False, overwrite_a: bool = False, check_finite: bool = True
) -> Traced:
    return step("cholesky", {"x": _square("cholesky", a)}, upper=not lower)


@rule_for("scipy.linalg.cho_factor")
def _cho_factor(
    a: Any, lower: bool = False, overwrite_a: bool = False, check_finite: bool = True
) -> tuple[Traced, bool]:
    return _cholesky(_square("cho_factor", a), lower), lower


@rule_for("scipy.linalg.cho_solve")
def _cho_solve(
    c_and_lower: Any, b: Any, overwrite_b: bool = False, check_finite: bool = True
) -> Traced:
    c, lower, b = _square("cho_solve", c_and_lower[0]), bool(c_and_lower[1]), lift(b)
    dtype, c = linalg.floating_dtype(c, b), in_double(c)
    found = b[:, None] if b.ndim == 1 else b
    for trans in "NC" if lower else "CN":
        found = _solve_triangular(c, found, trans, lower)
    return in_dtype(reshaped(found, found.shape[:-1]) if b.ndim == 1 else found, dtype)


@rule_for("scipy.linalg.lu_factor")
def _lu_factor(a: Any, overwrite_a: bool = False, check_finite: bool = True) -> tuple[Traced, ...]:
    return tuple(results("lu_factor", _square("lu_factor", a), "pivots"))


@rule_for("scipy.linalg.lu_solve")
def _lu_solve(
    lu_and_piv: Any, b: Any, trans: int = 0, overwrite_b: bool = False, check_finite: bool = True
) -> Traced:
    x, transpose = _transposition(_square("lu_solve", lu_and_piv[0]), trans)
    given = {"x": x, "pivots": lift(lu_and_piv[1]), "y": lift(b)}
    return step("lu_solve", given, transpose=transpose)


@rule_for("scipy.linalg.solve")
def _solve(
    a: Any,
    b: Any,
    lower: bool = False,
    overwrite_a: bool = False,
    overwrite_b: bool = False,
    check_finite: bool = True,
    assume_a: str | None = None,
    transposed: bool = False,
) -> Traced:
    """It reads the part of the matrix that SciPy does for `assume_a`."""
    x, b = _square("solve", a), lift(b)
    if transposed and x.dtype.kind == "c":
        raise TraceError("scipy.linalg.solve cannot transpose a complex matrix; pass a.T")
    if assume_a in ("upper triangular", "lower triangular"):
        return _solve_triangular(x, b, int(transposed), assume_a == "lower triangular")
    if assume_a in ("pos", "positive definite"):
        found = _cho_solve(_cho_factor(in_double(x), lower), b)
        return in_dtype(found, linalg.floating_dtype(x, b))
    if assume_a in ("sym", "symmetric", "her", "hermitian"):
        x = from_triangle(x, lower, conjugates=assume_a.startswith("her"))
    elif assume_a in _BANDS:
        places = lift(np.arange(x.shape[-1]))
        x = np.where(abs(places - places[:, None]) <= _BANDS[assume_a], x, 0)  # type: ignore[assignment]
    elif assume_a not in (None, "gen", "general", "banded"):
        raise ValueError(f"{assume_a!r} is not a recognized matrix structure")
    return linalg.solve(linalg.transposed(x) if transposed else x, b)


@rule_for("scipy.linalg.inv")
def _inv(
    a: Any,
    overwrite_a: bool = False,
    check_finite: bool = True,
    *,
    assume_a: str | None = None,
    lower: bool = False,
) -> Traced:
    x = _square("inv", a)
    return _solve(x, linalg.identity(x.shape[-1], x.dtype), lower, assume_a=assume_a)


@rule_for("scipy.linalg.det")
def _det(a: Any, overwrite_a: bool = False, check_finite: bool = True) -> Traced:
    return step("det", {"x": in_double(_square("det", a))})


@rule_for("scipy.linalg.eigh")
def _eigh(
    a: Any,
    b: Any = None,
    *,
    lower: bool = True,
    eigvals_only: bool = False,
    overwrite_a: bool = False,
    overwrite_b: bool = False,
    type: int = 1,
    check_finite: bool = True,
    subset_by_index: Any = None,
    subset_by_value: Any = None,
    driver: str | None = None,
) -> Any:
    if subset_by_value is not None:
        detail = "scipy.linalg.eigh cannot be traced with subset_by_value, which sets the shape"
        raise TraceError(f"{detail}; use subset_by_index, or np.where on all eigenvalues")
    x = _square("eigh", a)
    if b is None:
        values, vectors = results("eigh", x, "vectors", upper=not lower)
    else:
        values, vectors = _generalised_eigh(x, _square("eigh", b), lower, type)
    if subset_by_index is not None:
        first, last = map(int, subset_by_index)
        if not 0 <= first <= last < x.shape[-1]:
            raise ValueError(f"subset_by_index must ascend, from 0 to {x.shape[-1] - 1}")
        values, vectors = (each[..., first : last + 1].copy() for each in (values, vectors))
    return values if eigvals_only else (values, vectors)


def _generalised_eigh(a: Traced, b: Traced, lower: bool, kind: int) -> tuple[Traced, Traced]:
    """With b = L @ L^H, each of LAPACK's three problems becomes an ordinary one."""
    if kind not in (1, 2, 3):
        raise ValueError('"type" keyword only accepts 1, 2, and 3.')
    dtype, full = linalg.floating_dtype(a, b), from_triangle(in_double(a), lower)
    root = _cholesky(in_double(b if lower else conjugated(transposed(b))), lower=True)
    if kind == 1:
        half = conjugated(transposed(_solve_triangular(root, full, lower=True)))
        reduced = _solve_triangular(root, half, lower=True)
    else:
        reduced = matmul(conjugated(transposed(root)), matmul(full, root))
    values, turned = results("eigh", reduced, "vectors")
    vectors = matmul(root, turned) if kind == 3 else _solve_triangular(root, turned, "C", True)
    return in_dtype(values, real_dtype(dtype)), in_dtype(vectors, dtype)


@rule_for("scipy.linalg.eigvalsh")
def _eigvalsh(a: Any, b: Any = None, **options: Any) -> Any:
    return _eigh(a, b, eigvals_only=True, **options)


@rule_for("scipy.linalg.svd")
def _svd(
    a: Any,
    full_matrices: bool = True,
    compute_uv: bool = True,
    overwrite_a: bool = False,
    check_finite: bool = True,
    lapack_driver: str = "gesdd",
) -> Any:
    found = np.linalg.svd(_rectangular("svd", a), full_matrices, compute_uv)  # type: ignore[call-overload]
    return tuple(found) if compute_uv else found


@rule_for("scipy.linalg.svdvals")
def _svdvals(a: Any, overwrite_a: bool = False, check_finite: bool = True) -> Traced:
    return linalg.singular_values(_rectangular("svdvals", a))


@rule_for("scipy.linalg.qr")
def _qr(
    a: Any,
    overwrite_a: bool = False,
    lwork: int | None = None,
    mode: str = "full",
    pivoting: bool = False,
    check_finite: bool = True,
) -> tuple[Any, ...]:
    if pivoting or mode not in ("full", "r", "economic"):
        detail = f"scipy.linalg.qr cannot be traced with mode={mode!r} and pivoting={pivoting}"
        raise TraceError(f"{detail}; use 'full', 'r' or 'economic', and svd to find a rank")
    x = _rectangular("qr", a)
    q, r = results("qr", x, "r", complete=mode == "full")
    if mode != "r":
        return q, r
    return (np.concatenate([r, np.zeros_like(x[..., r.shape[-2] :, :], r.dtype)], -2),)


@rule_for("scipy.linalg.pinv")
def _pinv(
    a: Any,
    *,
    atol: Any = None,
    rtol: Any = None,
    return_rank: bool = False,
    check_finite: bool = True,
) -> Any:
    x = _rectangular("pinv", a)
    rcond = linalg.rounding_tolerance(x) if rtol is None else rtol
    values = linalg.singular_values(x)
    if atol is not None and x.size:
        rcond = rcond + atol / np.where(values[..., 0] > 0, values[..., 0], 1)
    inverse = linalg.pseudoinverse(x, rcond)
    if not return_rank:
        return inverse
    return inverse, np.sum(values > values[..., :1] * lift(rcond)[..., None], -1)


@rule_for("scipy.linalg.lstsq")
def _lstsq(
    a: Any,
    b: Any,
    cond: Any = None,
    overwrite_a: bool = False,
    overwrite_b: bool = False,
    check_finite: bool = True,
    lapack_driver: str | None = None,
) -> tuple[Any, ...]:
    if cond is None:
        cond = np.spacing(np.ones((), real_dtype(linalg.floating_dtype(lift(a), lift(b)))))
    found = linalg.least_squares("scipy.linalg.lstsq", a, b, linalg.least_squares_cutoff(cond))
    # That driver gives no residuals and no singular values.
    return (found[0], np.zeros(0), found[2], None) if lapack_driver == "gelsy" else found


@rule_for("scipy.linalg.norm")
def _norm(
    a: Any, ord: Any = None, axis: Any = None, keepdims: bool = False, check_finite: bool = True
) -> Any:
    return norms.norm(a, ord, axis, keepdims)
