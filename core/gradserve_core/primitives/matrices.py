"""Small functions on stacks of matrices, which the factorisations' rules share."""

import math
from collections.abc import Callable

import numpy as np

from gradserve_core.dtypes import DType, Shape, real_dtype
from gradserve_core.ir import Value, constant
from gradserve_core.primitives.elementwise import conjugated, convert, equal, keep, less, select
from gradserve_core.primitives.elementwise_rules import broadcast_shapes
from gradserve_core.primitives.index import concatenate, take, whole_window, window_along
from gradserve_core.primitives.reduce import SUM
from gradserve_core.primitives.scan import arange
from gradserve_core.primitives.shape import broadcast, moveaxis, padded, reshape, transpose


def transposed(x: Value) -> Value:
    return moveaxis(x, -1, -2)


def adjoint(x: Value) -> Value:
    return conjugated(transposed(x))


def real_part(x: Value) -> Value:
    return convert(x, real_dtype(x.dtype))


def as_row(x: Value) -> Value:
    return reshape(x, (*x.shape[:-1], 1, x.shape[-1]))


def as_column(x: Value) -> Value:
    return reshape(x, (*x.shape, 1))


def last_axes(x: Value, count: int = 1) -> Shape:
    return tuple(range(len(x.shape)))[-count:]


def entries(x: Value, which: range) -> Value:
    """Those of the last axis."""
    return take(x, window_along(x.shape, len(x.shape) - 1, which))


def block(x: Value, rows: range, columns: range) -> Value:
    return take(x, (*whole_window(x.shape[:-2]), rows, columns))


def beside(*parts: Value) -> Value:
    return concatenate(parts, len(parts[0].shape) - 1)


def above(*parts: Value) -> Value:
    return concatenate(parts, len(parts[0].shape) - 2)


def zeros(like: Value, rows: int, columns: int) -> Value:
    return constant((*like.shape[:-2], rows, columns), like.dtype, 0)


def identity(rows: int, columns: int, dtype: DType) -> Value:
    return convert(equal(as_column(arange(rows)), arange(columns)), dtype)


def diagonal(x: Value) -> Value:
    n = x.shape[-1]
    return entries(reshape(x, (*x.shape[:-2], n * n)), range(0, n * n, n + 1))


def triangle(x: Value, lower: bool, strict: bool = False) -> Value:
    """Zeros replace the rest of a square matrix, and with `strict` its diagonal too."""
    places = arange(x.shape[-1])
    near, far = (places, as_column(places)) if lower else (as_column(places), places)
    return keep(x, less(near, far) if strict else ~less(far, near))


def only_diagonal(x: Value) -> Value:
    places = arange(x.shape[-1])
    return keep(x, equal(as_column(places), places))


def hermitian(x: Value) -> Value:
    """The matrix that LAPACK sees when it reads only the lower triangle."""
    below = triangle(x, lower=True, strict=True)
    return below + adjoint(below) + convert(only_diagonal(real_part(x)), x.dtype)


def imaginary_part(x: Value) -> Value:
    """It stays imaginary: x less its real part."""
    return x - convert(real_part(x), x.dtype)


def inner_product(x: Value, y: Value) -> Value:
    """The sum of each pair of matrices' elementwise products. Nothing is conjugated."""
    products = x * y
    return reshape(SUM(products, axes=last_axes(products, 2)), products.shape[:-2])


def where_defined(tangents: Value, is_defined: Value) -> Value:
    """NaN elsewhere. As a rule's last factor, that spoils only the elements that are used."""
    return tangents * select(is_defined, convert(is_defined, tangents.dtype), math.nan)


def on_columns(function: Callable[[Value], Value], stack: Shape, b: Value) -> Value:
    """Applies a function that takes a stack of that shape, and treats each column on its own.

    Where the stack would have to broadcast to b's, b's matrices become more columns. So a matrix
    that is shared is neither copied nor factorised again.
    """
    full = broadcast_shapes(stack, b.shape[:-2])
    rank, (n, k) = len(full), b.shape[-2:]
    shared = [axis for axis, size in enumerate(padded(stack, rank)) if size != full[axis]]
    order = [*(axis for axis in range(rank) if axis not in shared), rank, *shared, rank + 1]
    moved = transpose(broadcast(b, (*full, n, k)), order)
    found = function(reshape(moved, (*stack, n, math.prod(full[axis] for axis in shared) * k)))
    return transpose(reshape(found, moved.shape), [order.index(axis) for axis in range(rank + 2)])


def example_matrices(rows: int, columns: int, is_complex: bool = False) -> np.ndarray:
    """Two matrices for the tests. They are far from singular, and from repeated values."""
    angles = np.arange(2 * rows * columns).reshape(2, rows, columns) ** 2
    noise = np.exp(1j * angles) if is_complex else np.cos(angles)
    return np.asarray(noise / 2 + np.eye(rows, columns) * (2 + 1.5 * np.arange(columns)))
