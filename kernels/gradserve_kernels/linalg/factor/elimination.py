"""LU factors on the CPU. NumPy has no stacked function for them."""

import numpy as np
from scipy.linalg import get_blas_funcs, get_lapack_funcs

from gradserve_kernels.linalg.stacks import parts
from gradserve_kernels.runtime.job import Array
from gradserve_kernels.runtime.supervision import checkpoint

# A larger matrix is factorised in panels of this many columns, with checkpoints between them.
PANEL = 384


def factorise_lu(a: Array, lu: Array, pivots: Array) -> None:
    """Each of lu's matrices lies column by column."""
    count, n, _ = a.shape
    if n <= 12 and count > 16 * n:
        lu[...] = _all_at_once(np.moveaxis(a, 0, -1).copy(), pivots)
        return
    getrf = get_lapack_funcs("getrf", (a,))
    for matrix, factors, swaps in zip(a, lu, pivots, strict=True):
        if n <= PANEL:
            factors[...], swaps[...], _ = getrf(matrix)
            continue
        factors[...] = matrix
        for panel in parts(n, PANEL):
            factors[panel.start :, panel], found, _ = getrf(factors[panel.start :, panel])
            swaps[panel] = found + panel.start
            _apply_panel(factors, panel, found)


def _apply_panel(a: Array, panel: slice, swaps: Array) -> None:
    """Swaps the rows of all other columns as the panel's were, and eliminates the later ones."""
    trsm, gemm = get_blas_funcs(("trsm", "gemm"), (a,))
    order = np.arange(panel.start, len(a))
    for row, other in enumerate(swaps.tolist()):
        order[row], order[other] = order[other], order[row]
    moved = np.flatnonzero(order != np.arange(panel.start, len(a)))
    corner, below = np.asfortranarray(a[panel, panel]), np.asfortranarray(a[panel.stop :, panel])
    for columns in parts(len(a), PANEL):
        checkpoint()
        if columns != panel:
            a[panel.start + moved, columns] = a[order[moved], columns]
        if columns.start > panel.start:
            a[panel, columns] = upper = trsm(1, corner, a[panel, columns], lower=True, diag=True)
            # SciPy's BLAS again, since its threads and NumPy's would compete for the cores.
            a[panel.stop :, columns] -= gemm(1, below, upper)


def _all_at_once(a: Array, pivots: Array) -> Array:
    """Eliminates in many small matrices together. `a` has the shape (n, n, count)."""
    for j in range(len(a)):
        column = a[j:, j]
        pivots[:, j] = chosen = j + np.argmax(np.abs(column.real) + np.abs(column.imag), 0)
        for i in range(j + 1, len(a)):
            is_chosen = chosen == i
            a[i], a[j] = np.where(is_chosen, a[j], a[i]), np.where(is_chosen, a[i], a[j])
        a[j + 1 :, j] /= np.where(a[j, j] == 0, 1, a[j, j])
        a[j + 1 :, j + 1 :] -= a[j + 1 :, j, None] * a[j, j + 1 :]
    return np.moveaxis(a, -1, 0)
