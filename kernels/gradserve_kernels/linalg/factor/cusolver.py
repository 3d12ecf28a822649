"""Calls cuSOLVER for each matrix of a stack, in place, and on the current stream.

CuPy's own linalg functions are not used, since they copy, compile kernels and drop the errors.
"""

from collections.abc import Iterator
from functools import partial
from typing import Any

import cupy

from gradserve_kernels.runtime.compiling import compiling
from gradserve_kernels.runtime.cuda.launch import SLICE_WORK
from gradserve_kernels.runtime.cuda.runtime import pace
from gradserve_kernels.runtime.job import Array

# These are CUBLAS_FILL_MODE_LOWER and CUSOLVER_EIG_MODE_VECTOR.
LOWER, WITH_VECTORS = 0, 1
_COMPLEX_NAMES = {"orgqr": "ungqr", "syevd": "heevd"}


class _Routine:
    """One routine, with the workspace that it asks for given these arguments."""

    def __init__(self, name: str, a: Array, *arguments: int) -> None:
        self._name = "z" + _COMPLEX_NAMES.get(name, name) if a.dtype.kind == "c" else "d" + name
        # Loading the library and its kernels takes seconds, as compiling does.
        with compiling(__name__, self._name):
            from cupy.cuda import cusolver

            handle = cupy.cuda.device.get_cusolver_handle()
            size = getattr(cusolver, f"{self._name}_bufferSize")(handle, *arguments)
        self._function = partial(getattr(cusolver, self._name), handle)
        self._workspace = cupy.empty(max(1, size), a.dtype)
        self.work, self.size = self._workspace.data.ptr, size

    def __call__(self, *arguments: Any) -> None:
        # A call is many launches, so even a small matrix takes a good part of a slice's time.
        pace(SLICE_WORK // 4)
        with compiling(__name__, self._name, "call"):
            self._function(*arguments)


def _addresses(*stacks: Array) -> Iterator[list[int]]:
    """For each matrix, where its part of each stack starts."""
    for number in range(len(stacks[0])):
        yield [each.data.ptr + number * (each.nbytes // len(each)) for each in stacks]


def potrf(a: Array, info: Array) -> None:
    n = a.shape[1]
    call = _Routine("potrf", a, LOWER, n, a.data.ptr, n)
    for matrix, status in _addresses(a, info):
        call(LOWER, n, matrix, n, call.work, call.size, status)


def getrf(a: Array, pivots: Array, info: Array) -> None:
    n = a.shape[1]
    call = _Routine("getrf", a, n, n, a.data.ptr, n)
    for matrix, swaps, status in _addresses(a, pivots, info):
        call(n, n, matrix, n, call.work, swaps, status)


def geqrf(a: Array, tau: Array, info: Array) -> None:
    _, n, m = a.shape
    call = _Routine("geqrf", a, m, n, a.data.ptr, m)
    for matrix, factors, status in _addresses(a, tau, info):
        call(m, n, matrix, m, factors, call.work, call.size, status)


def orgqr(a: Array, tau: Array, info: Array) -> None:
    _, n, m = a.shape
    call = _Routine("orgqr", a, m, n, n, a.data.ptr, m, tau.data.ptr)
    for matrix, factors, status in _addresses(a, tau, info):
        call(m, n, n, matrix, m, factors, call.work, call.size, status)


def syevd(a: Array, values: Array, info: Array) -> None:
    n = a.shape[1]
    call = _Routine("syevd", a, WITH_VECTORS, LOWER, n, a.data.ptr, n, values.data.ptr)
    for matrix, found, status in _addresses(a, values, info):
        call(WITH_VECTORS, LOWER, n, matrix, n, found, call.work, call.size, status)


def gesvd(a: Array, u: Array, values: Array, vh: Array, info: Array) -> None:
    n, every = a.shape[1], ord("A")
    call = _Routine("gesvd", a, n, n)
    for matrix, left, found, right, status in _addresses(a, u, values, vh, info):
        call(
            every, every, n, n, matrix, n, found, left, n, right, n, call.work, call.size, 0, status
        )
