"""NumPy's views of an array under another shape, as steps."""

from collections.abc import Callable
from typing import Any, NoReturn

import numpy as np
from numpy.lib.array_utils import normalize_axis_tuple

from gradserve.tracing.rules.copies import copied
from gradserve.tracing.steps import lift, rule_for, stand_in, step
from gradserve.tracing.values import RULES, Traced, View, is_contiguous, is_scalar
from gradserve_core.dtypes import Shape
from gradserve_core.errors import TraceError


def reshaped(x: Traced, shape: Shape) -> Traced:
    """Like `permuted` and `spread`, it gives a new value that is no view of x."""
    return step("reshape", {"x": x}, shape=shape)


def permuted(x: Traced, axes: Shape) -> Traced:
    return step("transpose", {"x": x}, axes=axes)


def spread(x: Traced, shape: Any) -> Traced:
    shape = np.broadcast_to(stand_in(x), shape).shape
    return step("broadcast_to", {"x": x}, shape=shape).as_array()


def along(axis: int, part: Any) -> tuple[Any, ...]:
    return (*[slice(None)] * axis, part)


def read_only(value: Any, read: Callable[[Traced], Traced], title: str) -> Traced:
    """A view that follows writes to its parent, but takes none itself."""

    def refuse(*values: Traced) -> NoReturn:
        raise ValueError(f"what {title} gives is read-only; use .copy()")

    x = copied(value) if is_scalar(value) else lift(value)
    return read(x).as_array().viewing(View(x, read, refuse))


def _long(shape: Shape) -> list[int]:
    return [length for length in shape if length != 1]


def _view_as(x: Traced, like: Any, may_copy: bool = False) -> Traced:
    """x under the shape of `like`. Without `may_copy`, NumPy copies only if it has to."""
    result = reshaped(x, shape := like.shape).as_array(isinstance(like, np.ndarray))
    result.is_contiguous = is_contiguous(x)
    has_strides = _long(shape) == _long(x.shape) or len(_long(x.shape)) < 2
    if not (result.is_contiguous or (has_strides and not may_copy)):
        return result.perhaps_viewing(x)
    return result.viewing(
        View(x, lambda x: reshaped(x, shape), lambda x, new: reshaped(new, x.shape))
    )


def _is_by_columns(title: str, x: Traced, order: Any) -> bool:
    order = str(order or "C").upper()
    if order not in ("C", "F", "A", "K") or (order, title) == ("K", "np.reshape"):
        raise ValueError(f"{title} does not take the order {order!r}")
    if order in ("A", "K") and not (is_contiguous(x) or len(_long(x.shape)) < 2):
        detail = f"{title} with order={order!r} depends on a memory order that a trace lacks"
        raise TraceError(f"{detail}; pass order='C' or order='F'")
    return bool(order == "F")


@rule_for(np.reshape)
def _reshape(a: Any, shape: Any, order: Any = "C", *, copy: bool | None = None) -> Any:
    x = lift(a)
    like = np.reshape(stand_in(x), shape)
    if _is_by_columns("np.reshape", x, order):
        turned: Any = _view_as(x.T, like.T)
        return copied(turned.T, "F") if copy else turned.T
    return copied(_view_as(x, like), "C") if copy else _view_as(x, like)


@rule_for(np.ravel)
def _ravel(a: Any, order: Any = "C") -> Traced:
    x = lift(a)
    source = x.T if _is_by_columns("np.ravel", x, order) else x
    return _view_as(source, np.broadcast_to(False, x.size), may_copy=True)


RULES[np.squeeze] = lambda a, axis=None: _view_as(x := lift(a), np.squeeze(stand_in(x), axis))
RULES[np.expand_dims] = lambda a, axis: _view_as(x := lift(a), np.expand_dims(stand_in(x), axis))


def _at_least(function: Callable[..., Any]) -> Callable[..., Any]:
    def one(array: Any) -> Any:
        x = lift(array)
        like = function(stand_in(x))
        return x if like.ndim == x.ndim else _view_as(x, like)

    return lambda *arys: one(arys[0]) if len(arys) == 1 else tuple(map(one, arys))


RULES.update({each: _at_least(each) for each in (np.atleast_1d, np.atleast_2d, np.atleast_3d)})


def _permuting(function: Callable[..., Any]) -> Callable[..., Traced]:
    def rule(a: Any, *arguments: Any, **options: Any) -> Traced:
        x = lift(a)
        # Each axis is as long as its number, so the result's shape is the permutation.
        axes = function(np.empty(range(x.ndim)), *arguments, **options).shape
        back = tuple(map(axes.index, range(x.ndim)))
        view = View(x, lambda x: permuted(x, axes), lambda x, new: permuted(new, back))
        result = permuted(x, axes).as_array(not is_scalar(a))
        moved = [axis for axis in axes if x.shape[axis] != 1]
        result.is_contiguous = moved == sorted(moved) and is_contiguous(x)
        return result.viewing(view)

    return rule


_PERMUTING: list[Any] = [np.transpose, np.swapaxes, np.moveaxis, np.rollaxis, np.matrix_transpose]
RULES.update({each: _permuting(each) for each in (*_PERMUTING, np.linalg.matrix_transpose)})


@rule_for(np.flip)
def _flip(m: Any, axis: Any = None) -> Any:
    x = lift(m)
    axes = range(x.ndim) if axis is None else normalize_axis_tuple(axis, x.ndim)
    return x[tuple(slice(None, None, -1 if n in axes else None) for n in range(x.ndim))]


RULES[np.flipud], RULES[np.fliplr] = lambda m: _flip(m, 0), lambda m: _flip(m, 1)


@rule_for(np.rot90)
def _rot90(m: Any, k: int = 1, axes: Any = (0, 1)) -> Any:
    x = lift(m)
    np.rot90(stand_in(x), k, axes)
    first, second = axes
    turned = _flip(x, [(), second, (first, second), first][k % 4])
    return np.swapaxes(turned, first, second) if k % 2 else turned


@rule_for(np.broadcast_to)
def _broadcast_to(array: Any, shape: Any, subok: bool = False) -> Traced:
    shape = np.broadcast_to(stand_in(lift(array)), shape).shape
    return read_only(array, lambda x: spread(x, shape), "np.broadcast_to")


@rule_for(np.broadcast_arrays)
def _broadcast_arrays(*args: Any, subok: bool = False) -> tuple[Any, ...]:
    shape = np.broadcast_shapes(*(np.shape(each) for each in args))
    found = [lift(each) for each in args]
    return tuple(x[...] if x.shape == shape else _broadcast_to(x, shape) for x in found)


@rule_for(np.meshgrid)
def _meshgrid(*xi: Any, copy: bool = True, sparse: bool = False, indexing: str = "xy") -> Any:
    given = [lift(each) for each in xi]
    likes = np.meshgrid(*map(stand_in, given), copy=False, sparse=True, indexing=indexing)  # type: ignore[call-overload]
    lines = [_view_as(x, like) for x, like in zip(given, likes, strict=True)]
    grids = lines if sparse else _broadcast_arrays(*lines)
    return tuple(copied(each, "C") if copy else each for each in grids)


@rule_for(np.ix_)
def _open_mesh(*args: Any) -> tuple[Any, ...]:
    if any(isinstance(each, Traced) and each.dtype == bool for each in args):
        raise TraceError("np.ix_ of a traced mask has a shape that depends on data; use np.where")
    likes = np.ix_(*[np.zeros(x.shape, int) if isinstance(x, Traced) else x for x in args])
    pairs = zip(args, likes, strict=True)
    return tuple(_view_as(x, like) if isinstance(x, Traced) else like for x, like in pairs)
