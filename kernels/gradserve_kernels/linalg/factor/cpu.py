"""Factorises with LAPACK, through NumPy's stacked functions where there is one."""

from collections.abc import Callable
from typing import Any

import numpy as np

from gradserve_kernels.linalg.factor import NOT_CONVERGED, NOT_POSITIVE, Factoring
from gradserve_kernels.linalg.factor.elimination import factorise_lu
from gradserve_kernels.linalg.stacks import check_faults, parts
from gradserve_kernels.runtime.cpu.threads import THREADS, parallel_map
from gradserve_kernels.runtime.job import Array

# From this many multiply-adds on, LAPACK has threads of its own for a matrix.
THREADED_STEPS = 64**3
# A part of the stack has about this many multiply-adds, and this many matrices at most.
PART_STEPS, MOST_MATRICES = 1 << 20, 8192


def _cholesky(a: Array) -> list[Array]:
    lower = np.linalg.cholesky(a)
    # Some builds of LAPACK pass a NaN on, and others refuse it.
    if not np.isfinite(np.linalg.diagonal(lower)).all():
        raise np.linalg.LinAlgError
    return [lower]


_METHODS: dict[str, tuple[Callable[[Array], Any], tuple[str, ...]]] = {
    "cholesky": (_cholesky, ("lower",)),
    "qr": (np.linalg.qr, ("q", "r")),
    "eigh": (np.linalg.eigh, ("values", "vectors")),
    "svd": (np.linalg.svd, ("u", "values", "vh")),
}


def run(spec: Factoring, a: Array, **outputs: Array) -> None:
    a, outputs = a.mT, {name: x.mT if x.ndim == 3 else x for name, x in outputs.items()}

    def factorise(part: slice) -> None:
        if spec.method == "lu":
            factorise_lu(a[part], outputs["lu"][part], outputs["pivots"][part])
            return
        function, names = _METHODS[spec.method]
        try:
            for name, found in zip(names, function(a[part]), strict=True):
                outputs[name][part] = found
        except np.linalg.LinAlgError:
            is_bad = np.array([_fails(function, each) for each in a[part]])
            fault = NOT_POSITIVE if spec.method == "cholesky" else NOT_CONVERGED
            check_faults(is_bad, part.start, spec.stack, fault)
            raise

    listed = list(parts(len(a), _part(spec)))
    parallel_map(factorise, listed, a.size if spec.steps < THREADED_STEPS else 0)


def _part(spec: Factoring) -> int:
    return max(1, min(spec.matrices, MOST_MATRICES, PART_STEPS // spec.steps))


def _fails(function: Callable[[Array], Any], matrix: Array) -> bool:
    try:
        function(matrix)
    except np.linalg.LinAlgError:
        return True
    return False


def workspace(spec: Factoring, **tensors: Array) -> int:
    """NumPy makes a part's results and a copy or two, beside what the scratch covers."""
    threads = THREADS if spec.steps < THREADED_STEPS and spec.matrices > _part(spec) else 1
    return threads * 4 * _part(spec) * (spec.m + 1) * spec.n * spec.dtype.itemsize
