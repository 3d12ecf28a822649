"""Multiplies with cuBLAS. CuPy's own matmul would copy the result, and often the factors."""

from collections.abc import Callable
from functools import partial

import cupy
import numpy as np

from gradserve_core.dtypes import DType
from gradserve_kernels.linalg.matmul import Multiplication
from gradserve_kernels.runtime.compiling import compiling
from gradserve_kernels.runtime.cuda.launch import SLICE_WORK
from gradserve_kernels.runtime.cuda.recording import Recorder
from gradserve_kernels.runtime.cuda.runtime import pace
from gradserve_kernels.runtime.job import Array

# cuBLAS takes the distance between a matrix's rows as an int32.
LONGEST_ROW = 2**31 - 1
_LETTERS: dict[DType, str] = dict(zip(map(np.dtype, "fdFD"), "sdcz", strict=True))
_ZERO_AND_ONE = {dtype: np.arange(2).astype(dtype) for dtype in _LETTERS}
_ADDRESSES = {dtype: each.ctypes.data for dtype, each in _ZERO_AND_ONE.items()}


def run(spec: Multiplication, x: Array, y: Array, out: Array) -> None:
    x, y = spec.factors(x, y)
    if _is_one_call(spec):
        _multiply(x, y, out, False)
        return
    for in_x, in_y, in_out, adds in spec.product.blocks(SLICE_WORK):
        pace(SLICE_WORK)
        left, right, part = _reachable(x[in_x]), _reachable(y[in_y]), out[in_out]
        _multiply(left, right, result := _reachable(part), adds)
        if result is not part:
            part[...] = result


def record(recorder: Recorder, spec: Multiplication, **tensors: Array) -> None:
    """CuPy keeps cuBLAS out of a graph, so the call's arguments are only worked out ahead."""
    if _is_one_call(spec):
        x, y = spec.factors(tensors["x"], tensors["y"])
        recorder.add_call(_bound(x, y, tensors["out"], False), {}, spec.product.work)
    else:
        recorder.add_call(partial(run, spec), tensors, spec.product.work)


def _is_one_call(spec: Multiplication) -> bool:
    return spec.product.work <= SLICE_WORK and max(spec.product[:4]) <= LONGEST_ROW


def _reachable(x: Array) -> Array:
    return x if max(x.strides[1:]) // x.itemsize <= LONGEST_ROW else x.copy()


def _multiply(x: Array, y: Array, out: Array, adds: bool) -> None:
    with compiling(__name__, x.dtype):
        _bound(x, y, out, adds)()


def _bound(x: Array, y: Array, out: Array, adds: bool) -> Callable[[], None]:
    """cuBLAS sees each C-ordered matrix as its transpose, so it is given y and then x."""
    # This import is late because it loads the library.
    from cupy.cuda import cublas

    (stack, m, k), n, dtype = x.shape, y.shape[2], x.dtype
    zero = _ADDRESSES[dtype]
    one = zero + dtype.itemsize
    (y_op, *right), (x_op, *left), (_, *result) = (_matrix(each, stack) for each in (y, x, out))
    gemm = getattr(cublas, f"{_LETTERS[dtype]}gemm{'StridedBatched' * (stack > 1)}")
    given = [y_op, x_op, n, m, k, one, *right, *left, one if adds else zero, *result]
    given += [stack] * (stack > 1)
    # Each thread has a handle of its own.
    return lambda: gemm(cupy.cuda.device.get_cublas_handle(), *given)


def _matrix(x: Array, stack: int) -> list[int]:
    """Whether cuBLAS must transpose it, its address, and its strides of rows and of matrices."""
    (_, rows, columns), (apart, down, across) = x.shape, [n // x.itemsize for n in x.strides]
    is_flipped = columns > 1 and across != 1
    count, length, step = (columns, rows, across) if is_flipped else (rows, columns, down)
    return [is_flipped, x.data.ptr, step if count > 1 else length, *[apart] * (stack > 1)]
