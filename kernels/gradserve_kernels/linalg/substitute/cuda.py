"""Solves small triangular systems with a thread for each column, and others with cuBLAS."""

import cupy
import numpy as np

from gradserve_kernels.linalg.stacks import check_faults, launch, parts
from gradserve_kernels.linalg.substitute import CHECKED_AT_ONCE, SINGULAR, System
from gradserve_kernels.linalg.substitute.plan import is_small, kernels_for
from gradserve_kernels.runtime.compiling import compiling
from gradserve_kernels.runtime.cuda.launch import SLICE_WORK, int64_struct
from gradserve_kernels.runtime.cuda.runtime import copy, pace, start
from gradserve_kernels.runtime.job import Array


def run(spec: System, a: Array, b: Array, out: Array) -> None:
    find_singular, substitute = kernels_for(a.dtype)
    for part in parts(len(a), CHECKED_AT_ONCE) if spec.checks else ():
        is_singular = cupy.empty(part.stop - part.start, "i4")
        start(
            launch(find_singular, len(is_singular)), len(is_singular), spec.n, a[part], is_singular
        )
        check_faults(is_singular.get(), part.start, spec.stack, SINGULAR)
        del is_singular
    if not is_small(spec):
        copy(out, b)
        _with_cublas(spec, a, out)
        return
    system = int64_struct(spec.n, spec.k, spec.lower, spec.unit, spec.transposed)
    column_work = 4 * spec.n * (spec.n + 4)
    for part in parts(len(a) * spec.k, SLICE_WORK // column_work):
        pace(column_work * (threads := part.stop - part.start))
        start(launch(substitute, threads), part.start, part.stop, system, a, b, out)


def _with_cublas(spec: System, a: Array, x: Array) -> None:
    """cuBLAS sees each matrix's transpose, so it solves from the right, in the other triangle."""
    n, k, one = spec.n, spec.k, np.ones(1, a.dtype)
    with compiling(__name__):
        from cupy.cuda import cublas

        handle = cupy.cuda.device.get_cublas_handle()
    trsm = cublas.ztrsm if a.dtype.kind == "c" else cublas.dtrsm
    options = (
        cublas.CUBLAS_SIDE_RIGHT,
        cublas.CUBLAS_FILL_MODE_UPPER if spec.lower else cublas.CUBLAS_FILL_MODE_LOWER,
        cublas.CUBLAS_OP_T if spec.transposed else cublas.CUBLAS_OP_N,
        cublas.CUBLAS_DIAG_UNIT if spec.unit else cublas.CUBLAS_DIAG_NON_UNIT,
    )
    for number in range(len(a)):
        matrix = a.data.ptr + number * n * n * a.itemsize
        for part in parts(k, 4 * SLICE_WORK // (n * n)):
            columns = part.stop - part.start
            sides = x.data.ptr + (number * n * k + part.start) * x.itemsize
            pace(max(n * n * columns // 4, SLICE_WORK // 16))
            with compiling(__name__, a.dtype):
                trsm(handle, *options, columns, n, one.ctypes.data, matrix, n, sides, k)
