"""NumPy's ways to move elements about, as steps."""

from collections.abc import Callable
from typing import Any, NoReturn

import numpy as np
from numpy.lib.array_utils import normalize_axis_index, normalize_axis_tuple

from gradserve.tracing.rules.copies import astype
from gradserve.tracing.steps import lift, operands, rule_for, stand_in, step
from gradserve.tracing.values import QUERIES, RULES, Traced, View, is_scalar
from gradserve_core.dtypes import Shape
from gradserve_core.errors import TraceError

RULES[np.shape] = lambda a: a.shape
RULES[np.ndim] = lambda a: a.ndim
RULES[np.size] = lambda a, axis=None: np.size(stand_in(a), axis)
QUERIES.update([np.shape, np.ndim, np.size])


def _reshaped(x: Traced, shape: Shape) -> Traced:
    return step("reshape", {"x": x}, shape=shape)


def _unknown(*values: Traced) -> NoReturn:
    # It depends on a memory layout that a trace does not have.
    detail = "a reshape may be a view, so a write in place cannot be traced through it or past it"
    raise TraceError(f"{detail}; write a = a + b, or use .copy()")


def _reshaping(function: Callable[..., Any]) -> Callable[..., Traced]:
    def rule(a: Any, *arguments: Any, order: str = "C", **options: Any) -> Traced:
        if order != "C" or any(isinstance(each, str) and each != "C" for each in arguments):
            raise TraceError(f"np.{function.__name__} can be traced only in C order")
        x, like = lift(a), function(stand_in(a), *arguments, **options)
        result = _reshaped(x, shape := like.shape).as_array(isinstance(like, np.ndarray))
        if options.get("copy"):
            return result
        if function is np.ravel or [n for n in shape if n != 1] != [n for n in x.shape if n != 1]:
            return result.viewing(View(x, _unknown, _unknown))
        return result.viewing(
            View(x, lambda x: _reshaped(x, shape), lambda x, new: _reshaped(new, x.shape))
        )

    return rule


for _function in (np.reshape, np.ravel, np.squeeze, np.expand_dims):
    RULES[_function] = _reshaping(_function)


def _permuted(x: Traced, axes: Shape) -> Traced:
    return step("transpose", {"x": x}, axes=axes)


def _permuting(function: Callable[..., Any]) -> Callable[..., Traced]:
    def rule(a: Any, *arguments: Any, **options: Any) -> Traced:
        # Each axis is as long as its number, so the result's shape is the permutation.
        x, numbered = lift(a), np.empty(range(a.ndim))
        axes = function(numbered, *arguments, **options).shape
        back = tuple(map(axes.index, range(x.ndim)))
        view = View(x, lambda x: _permuted(x, axes), lambda x, new: _permuted(new, back))
        return _permuted(x, axes).as_array(not is_scalar(a)).viewing(view)

    return rule


for _function in (np.transpose, np.swapaxes, np.moveaxis):  # type: ignore[assignment]
    RULES[_function] = _permuting(_function)


def _along(axis: int, part: slice | int) -> tuple[Any, ...]:
    return (*[slice(None)] * axis, part)


@rule_for(np.flip)
def _flip(m: Any, axis: Any = None) -> Any:
    axes = range(m.ndim) if axis is None else normalize_axis_tuple(axis, m.ndim)
    return lift(m)[tuple(slice(None, None, -1 if n in axes else None) for n in range(m.ndim))]


@rule_for(np.diff)
def _diff(a: Any, n: int = 1, axis: int = -1, prepend: Any = None, append: Any = None) -> Any:
    a = lift(a)
    if n < 0:
        raise ValueError(f"order must be non-negative but got {n}")
    axis = normalize_axis_index(axis, a.ndim)
    if n and (prepend is not None or append is not None):
        end = (*a.shape[:axis], 1, *a.shape[axis + 1 :])
        parts = [lift(each) for each in (prepend, a, append) if each is not None]
        a = _concatenate([each if each.ndim else _spread(each, end) for each in parts], axis)
    for _ in range(n):
        later, earlier = a[_along(axis, slice(1, None))], a[_along(axis, slice(-1))]
        a = later != earlier if a.dtype == bool else later - earlier
    return a


def _spread(x: Traced, shape: Any) -> Traced:
    shape = np.broadcast_to(stand_in(x), shape).shape
    return step("broadcast_to", {"x": x}, shape=shape).as_array()


def _read_only(*values: Traced) -> NoReturn:
    raise ValueError("what np.broadcast_to gives is read-only; use .copy()")


@rule_for(np.broadcast_to)
def _broadcast_to(array: Any, shape: Any) -> Traced:
    x = lift(np.copy(array) if is_scalar(array) else array)
    shape = (result := _spread(x, shape)).shape
    return result.viewing(View(x, lambda x: _spread(x, shape), _read_only))


@rule_for(np.full_like)
def _full_like(a: Any, fill_value: Any, dtype: Any = None) -> Traced:
    return _spread(astype(fill_value, dtype or a.dtype), a.shape)


RULES[np.zeros_like] = lambda a, dtype=None: _full_like(a, 0, dtype)
RULES[np.ones_like] = lambda a, dtype=None: _full_like(a, 1, dtype)


@rule_for(np.concatenate)
def _concatenate(arrays: Any, axis: int | None = 0) -> Traced:
    found, _ = operands(*(arrays if axis is not None else map(np.ravel, arrays)))
    parts = [lift(each) for each in found]
    axis = normalize_axis_index(axis or 0, parts[0].ndim)
    if len({(part.shape[:axis], part.shape[axis + 1 :], part.ndim) for part in parts}) > 1:
        raise ValueError(f"shapes {[part.shape for part in parts]} differ beside axis {axis}")
    return step("concatenate", {"x": parts}, axis=axis)


@rule_for(np.stack)
def _stack(arrays: Any, axis: int = 0) -> Traced:
    return _concatenate([np.expand_dims(each, axis) for each in arrays], axis)
