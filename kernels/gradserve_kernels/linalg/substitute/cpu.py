"""Solves triangular systems with BLAS, or many small ones together with NumPy."""

import numpy as np
from scipy.linalg import get_blas_funcs

from gradserve_kernels.linalg.stacks import check_faults, column_parts, parts
from gradserve_kernels.linalg.substitute import SINGULAR, System
from gradserve_kernels.runtime.job import Array
from gradserve_kernels.runtime.supervision import checkpoint

# A part has this many elements of b, which is 128 columns of the largest triangle.
PART_ELEMENTS = 1 << 18


def run(spec: System, a: Array, b: Array, out: Array) -> None:
    for part in parts(len(a), PART_ELEMENTS // spec.n) if spec.checks else ():
        checkpoint()
        is_singular = (np.linalg.diagonal(a[part]) == 0).any(1)
        check_faults(is_singular, part.start, spec.stack, SINGULAR)
    # A triangle that is read for a single column costs as much as several columns do.
    most = PART_ELEMENTS // spec.n // max(1, spec.n // (16 * spec.k) if len(a) > 1 else 1)
    solve = _all_at_once if spec.n <= 16 and len(a) > 4 * spec.n else _one_by_one
    for matrices, columns in column_parts(len(a), spec.k, most):
        checkpoint()
        solve(spec, a[matrices], b[matrices, :, columns], out[matrices, :, columns])


def _one_by_one(spec: System, a: Array, b: Array, out: Array) -> None:
    """BLAS sees each matrix's transpose, so it solves from the right, in the other triangle."""
    trsm = get_blas_funcs("trsm", (a,))
    options = {"lower": not spec.lower, "trans_a": spec.transposed, "diag": spec.unit}
    for matrix, sides, found in zip(a, b, out, strict=True):
        found[...] = trsm(1, matrix.T, sides.T, side=1, **options).T


def _all_at_once(spec: System, a: Array, b: Array, out: Array) -> None:
    a = a.mT if spec.transposed else a
    if spec.lower == spec.transposed:
        a, b, out = a[:, ::-1, ::-1], b[:, ::-1], out[:, ::-1]
    with np.errstate(all="ignore"):
        for i in range(spec.n):
            rest = b[:, i] - np.einsum("sj,sjk->sk", a[:, i, :i], out[:, :i])
            out[:, i] = rest if spec.unit else rest / a[:, i, i, None]


def workspace(spec: System, b: Array, **tensors: Array) -> int:
    return int(3 * min(b.size, PART_ELEMENTS) * b.dtype.itemsize)
