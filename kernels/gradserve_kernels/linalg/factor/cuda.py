"""Factorises small matrices with a thread for each, and others with cuSOLVER."""

from collections.abc import Callable

import cupy

from gradserve_kernels.linalg.factor import NOT_CONVERGED, NOT_POSITIVE, Factoring, cusolver
from gradserve_kernels.linalg.factor.plan import kernel
from gradserve_kernels.linalg.stacks import check_faults, launch, parts
from gradserve_kernels.runtime.cuda.launch import SLICE_WORK
from gradserve_kernels.runtime.cuda.runtime import clear, copy, pace, start
from gradserve_kernels.runtime.job import Array


def run(spec: Factoring, a: Array, **outputs: Array) -> None:
    for part in parts(spec.matrices, spec.part):
        if part.start:
            pace(SLICE_WORK)
        # As LAPACK's info, this is other than 0 for a matrix that has failed.
        info = clear(cupy.empty(part.stop - part.start, "i4"))
        _METHODS[spec.method](spec, a[part], info, **{n: x[part] for n, x in outputs.items()})
        if spec.method in _FAULTS:
            check_faults(info.get() != 0, part.start, spec.stack, _FAULTS[spec.method])


def _start(name: str, spec: Factoring, threads: int, *arguments: object) -> None:
    """Each kernel takes its number of threads, and then m and n."""
    start(launch(kernel(name, spec.dtype), threads), threads, spec.m, spec.n, *arguments)


def _cholesky(spec: Factoring, a: Array, info: Array, lower: Array) -> None:
    _start("copy_triangle", spec, lower.size, a, lower, 1)
    if spec.is_small:
        _start("small_cholesky", spec, len(a), lower)
    else:
        cusolver.potrf(lower, info)
        # cuSOLVER may use the other triangle as room to work in.
        _start("copy_triangle", spec, lower.size, lower, lower, 1)
    _start("check_cholesky", spec, len(a), lower, info)


def _lu(spec: Factoring, a: Array, info: Array, lu: Array, pivots: Array) -> None:
    copy(lu, a)
    if spec.is_small:
        _start("small_lu", spec, len(a), lu, pivots)
    else:
        cusolver.getrf(lu, pivots, info)
        _start("count_from_zero", spec, pivots.size, pivots)


def _qr(spec: Factoring, a: Array, info: Array, q: Array, r: Array) -> None:
    copy(q, a)
    tau = cupy.empty((len(a), spec.n), a.dtype)
    if spec.is_small:
        _start("small_qr", spec, len(a), q, r, tau)
    else:
        cusolver.geqrf(q, tau, info)
        _start("copy_triangle", spec, r.size, q, r, 0)
        cusolver.orgqr(q, tau, info)


def _eigh(spec: Factoring, a: Array, info: Array, values: Array, vectors: Array) -> None:
    if spec.is_small:
        _start("small_eigh", spec, len(a), _copy_of(a), values, vectors, info)
    else:
        copy(vectors, a)
        cusolver.syevd(vectors, values, info)


def _svd(spec: Factoring, a: Array, info: Array, u: Array, values: Array, vh: Array) -> None:
    if spec.is_small:
        copy(u, a)
        signs, tau = (cupy.empty((len(a), spec.n), a.dtype) for _ in range(2))
        _start("small_svd", spec, len(a), u, values, vh, signs, tau, info)
    else:
        cusolver.gesvd(_copy_of(a), u, values, vh, info)


def _copy_of(a: Array) -> Array:
    copy(found := cupy.empty(a.shape, a.dtype), a)
    return found


_METHODS: dict[str, Callable[..., None]] = {
    "cholesky": _cholesky,
    "lu": _lu,
    "qr": _qr,
    "eigh": _eigh,
    "svd": _svd,
}
_FAULTS = {"cholesky": NOT_POSITIVE, "eigh": NOT_CONVERGED, "svd": NOT_CONVERGED}
