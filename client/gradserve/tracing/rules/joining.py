"""NumPy's ways to join arrays and to cut them apart, as steps."""

import itertools
import operator
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_index, normalize_axis_tuple

from gradserve.tracing.rules.copies import astype, check_cast, copied
from gradserve.tracing.rules.shapes import along, reshaped, spread
from gradserve.tracing.steps import lift, rule_for, stand_in, step
from gradserve.tracing.values import RULES, Traced, holds_symbolic, is_contiguous
from gradserve_core.errors import TraceError

# Up to this many runs of neighbouring positions are cheaper as slices than as a gather.
MOST_RUNS = 8


def check_plain(title: str, name: str, value: Any) -> None:
    if holds_symbolic(value):
        detail = f"{title} cannot take a traced {name}, which decides where the elements go"
        raise TraceError(f"{detail}; pass plain integers, or index with an array of positions")


def picked(x: Traced, positions: Any, axis: int) -> Any:
    """A new array of x's slices at those positions, which are plain and not negative."""
    breaks = np.flatnonzero(np.diff(positions) != 1) + 1
    if len(breaks) >= MOST_RUNS:
        return x[along(axis, positions)]
    runs = [slice(run[0], run[-1] + 1) for run in np.split(positions, breaks) if run.size]
    return concatenate([x[along(axis, run)] for run in runs or [slice(0)]], axis)


def _parts(arrays: Any, dtype: Any, casting: Any) -> list[Traced]:
    if not (parts := [lift(each) for each in arrays]):
        raise ValueError("need at least one array to concatenate")
    if dtype is not None or casting != "same_kind":
        own = {part.dtype for part in parts}
        wanted = np.result_type(*own) if dtype is None else np.dtype(dtype)
        for each in own:
            check_cast(each, wanted, casting)
        return [astype(part, wanted, copy=False) for part in parts]
    return parts


@rule_for(np.concatenate)
def concatenate(
    arrays: Any, axis: int | None = 0, *, dtype: Any = None, casting: Any = "same_kind"
) -> Traced:
    parts = _parts(arrays, dtype, casting)
    if axis is None:
        parts, axis = [reshaped(part, (part.size,)) for part in parts], 0
    if not parts[0].shape:
        raise ValueError("zero-dimensional arrays cannot be concatenated; use np.stack")
    axis = normalize_axis_index(axis, parts[0].ndim)
    shapes = {part.shape for part in parts}
    if len({(shape[:axis], shape[axis + 1 :], len(shape)) for shape in shapes}) > 1:
        raise ValueError(f"shapes {sorted(shapes)} differ beside axis {axis}")
    result = step("concatenate", {"x": parts}, axis=axis)
    result.is_contiguous = all(map(is_contiguous, parts))
    return result


@rule_for(np.stack)
def stack(arrays: Any, axis: int = 0, *, dtype: Any = None, casting: Any = "same_kind") -> Traced:
    parts = _parts(arrays, dtype, casting)
    if len(shapes := {part.shape for part in parts}) > 1:
        raise ValueError(f"all input arrays must have the same shape, not {sorted(shapes)}")
    result = step("stack", {"x": parts}, axis=normalize_axis_index(axis, parts[0].ndim + 1))
    result.is_contiguous = all(map(is_contiguous, parts))
    return result


def _raised(x: Traced, rank: int) -> Traced:
    """With axes of length 1 in front, up to that rank."""
    return x if x.ndim >= rank else reshaped(x, (1,) * (rank - x.ndim) + x.shape)


@rule_for(np.hstack)
def _hstack(tup: Any, *, dtype: Any = None, casting: Any = "same_kind") -> Traced:
    parts = [_raised(each, 1) for each in _parts(tup, dtype, casting)]
    return concatenate(parts, int(parts[0].ndim > 1))


@rule_for(np.vstack)
def _vstack(tup: Any, *, dtype: Any = None, casting: Any = "same_kind") -> Traced:
    parts = _parts(tup, dtype, casting)
    if all(each.ndim == 1 for each in parts):
        return stack(parts)
    return concatenate([_raised(each, 2) for each in parts])


RULES[np.dstack] = lambda tup: concatenate([np.atleast_3d(lift(each)) for each in tup], 2)


@rule_for(np.column_stack)
def _column_stack(tup: Any) -> Traced:
    return concatenate([x if x.ndim > 1 else reshaped(x, (x.size, 1)) for x in map(lift, tup)], 1)


@rule_for(np.block)
def _block(arrays: Any) -> Traced:
    def ranks(nested: Any, depth: int) -> set[tuple[int, int]]:
        if isinstance(nested, tuple):
            raise TypeError("np.block takes nested lists, not tuples")
        if not isinstance(nested, list):
            return {(depth, np.ndim(nested))}
        return set().union(*(ranks(each, depth + 1) for each in nested))

    depths, own = zip(*ranks(arrays, 0), strict=True)
    if len(set(depths)) > 1:
        raise ValueError("np.block's lists must all be nested to one depth")

    def joined(nested: Any, axis: int) -> Traced:
        if not isinstance(nested, list):
            return _raised(copied(nested), max(*depths, *own))
        return concatenate([joined(each, axis + 1) for each in nested], axis)

    return joined(arrays, -depths[0])


@rule_for(np.append)
def _append(arr: Any, values: Any, axis: int | None = None) -> Traced:
    return concatenate([arr, values], axis)


def _lanes(array: Any, axis: int | None) -> tuple[Traced, int]:
    x = lift(array)
    return (reshaped(x, (x.size,)), 0) if axis is None else (x, normalize_axis_index(axis, x.ndim))


@rule_for(np.delete)
def _delete(arr: Any, obj: Any, axis: int | None = None) -> Any:
    check_plain("np.delete", "index", obj)
    x, axis = _lanes(arr, axis)
    return picked(x, np.delete(np.arange(x.shape[axis]), obj), axis)


@rule_for(np.insert)
def _insert(arr: Any, obj: Any, values: Any, axis: int | None = None) -> Any:
    check_plain("np.insert", "index", obj)
    x, axis = _lanes(arr, axis)
    new: Any = _raised(astype(values, x.dtype), x.ndim)
    old = np.arange(length := x.shape[axis])
    count = len(np.insert(old, obj, 0)) - length
    if count == 1:
        # At a single place NumPy inserts as many slices as the values have.
        new = new if isinstance(obj, slice) or np.ndim(obj) else np.moveaxis(new, 0, axis)
        count = new.shape[axis]
    new = spread(new, (*x.shape[:axis], count, *x.shape[axis + 1 :]))
    return picked(concatenate([x, new], axis), np.insert(old, obj, length + np.arange(count)), axis)


@rule_for(np.roll)
def _roll(a: Any, shift: Any, axis: Any = None) -> Traced:
    x: Any = lift(a)
    if axis is None:
        return reshaped(_roll(reshaped(x, (x.size,)), shift, 0), x.shape).as_array()
    axes = normalize_axis_tuple(axis, x.ndim, allow_duplicate=True)
    if np.ndim(shift) > 1:
        raise ValueError("'shift' and 'axis' should be scalars or 1D sequences")
    shifts = list(shift) if np.ndim(shift) else [shift]
    for place, along_it in np.broadcast(range(len(shifts)), axes):
        if not (length := x.shape[along_it]):
            continue
        if holds_symbolic(by := shifts[place]):
            x = x[along(along_it, (np.arange(length) - by) % length)]
        elif cut := -int(by) % length:
            parts = x[along(along_it, slice(cut, None))], x[along(along_it, slice(cut))]
            x = concatenate(parts, along_it)
    return copied(x)


def _centring(sign: int) -> Callable[..., Traced]:
    def rule(x: Any, axes: Any = None) -> Traced:
        x = lift(x)
        axes = normalize_axis_tuple(range(x.ndim) if axes is None else axes, x.ndim)
        return _roll(x, [sign * (x.shape[axis] // 2) for axis in axes], axes)

    return rule


RULES[np.fft.fftshift], RULES[np.fft.ifftshift] = _centring(1), _centring(-1)


@rule_for(np.array_split)
def _array_split(ary: Any, indices_or_sections: Any, axis: int = 0) -> list[Any]:
    check_plain("np.split", "number of sections or list of indices", indices_or_sections)
    x, axis = _lanes(ary, axis)
    ends: Sequence[Any]
    if np.ndim(indices_or_sections):
        ends = [0, *map(operator.index, indices_or_sections), None]
    else:
        lengths = map(len, np.array_split(np.empty((x.shape[axis], 0)), indices_or_sections))
        ends = list(itertools.accumulate(lengths, initial=0))
    return [x[along(axis, slice(*pair))] for pair in itertools.pairwise(ends)]


def _splitting(function: Callable[..., Any], axis_for: Callable[..., int]) -> Callable[..., Any]:
    def rule(ary: Any, indices_or_sections: Any, *arguments: Any, **options: Any) -> list[Any]:
        check_plain("np.split", "number of sections or list of indices", indices_or_sections)
        # NumPy checks the rank, and that the sections come out equal.
        function(stand_in(x := lift(ary)), indices_or_sections, *arguments, **options)
        return _array_split(x, indices_or_sections, axis_for(x, *arguments, **options))

    return rule


RULES[np.split] = _splitting(np.split, lambda x, axis=0: axis)
RULES[np.vsplit] = _splitting(np.vsplit, lambda x: 0)
RULES[np.hsplit] = _splitting(np.hsplit, lambda x: int(x.ndim > 1))
RULES[np.dsplit] = _splitting(np.dsplit, lambda x: 2)


@rule_for(np.unstack)
def _unstack(x: Any, *, axis: int = 0) -> tuple[Any, ...]:
    x, axis = _lanes(x, axis)
    return tuple(x[along(axis, place)] for place in range(x.shape[axis]))
