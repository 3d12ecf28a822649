"""NumPy's functions that write or combine values at arrays of indices, as steps."""

import operator
from functools import partial
from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_index

from gradserve.tracing.advanced_index import as_indices
from gradserve.tracing.rules.gathers import along_axis, in_mode, lane_indices
from gradserve.tracing.rules.indexing import combined_at, set_value, write_at
from gradserve.tracing.steps import NUMBERS, lift, rule_for, step
from gradserve.tracing.values import RULES, Symbolic, Traced
from gradserve_core.dtypes import MASK
from gradserve_core.errors import TraceError
from gradserve_core.steps.gathers import out_of_range


def _at(name: str, a: Any, indices: Any, b: Any) -> None:
    write_at(f"np.{name}.at", a, lambda x: combined_at(x, indices, b, name))


@rule_for((np.subtract, "at"))
def _subtract_at(a: Any, indices: Any, b: Any) -> None:
    # The values are widened first, since a narrow or unsigned integer may have no negative.
    values = lift(np.asarray(b, np.result_type(a.dtype, b)) if type(b) in NUMBERS else b)
    negated = -values.astype(np.promote_types(values.dtype, a.dtype))
    write_at("np.subtract.at", a, lambda x: combined_at(x, indices, negated, "add"))


def _reduceat(name: str, array: Any, indices: Any, axis: Any = 0, dtype: Any = None) -> Traced:
    x, starts = lift(array if dtype is None else lift(array).astype(dtype)), as_indices(indices)
    axis = normalize_axis_index(axis, x.ndim)
    if starts.ndim != 1 or starts.dtype == MASK:
        raise ValueError(f"np.{name}.reduceat needs a vector of integers as its indices")
    if isinstance(starts, np.ndarray):
        x, starts = _in_order(x, starts.astype(np.intp), axis)
    result = step("reduceat", {"x": x, "indices": lift(starts)}, axis=axis, combine=name)
    return result if dtype is None else result.astype(dtype)


def _in_order(x: Traced, starts: Any, axis: int) -> tuple[Any, Any]:
    """The step takes no index that is less than the one before, so segments are laid end to end."""
    length = x.shape[axis]
    if (faults := starts[(starts < 0) | (starts >= length)]).size:
        raise IndexError(out_of_range(faults[0], axis, length))
    if np.all((lengths := np.diff(starts, append=length)) >= 0):
        return x, starts
    ends = np.cumsum(lengths := np.maximum(lengths, 1))
    sources = np.arange(ends[-1]) + np.repeat(starts - (ends - lengths), lengths)
    return np.take(x, sources, axis), ends - lengths


for _ufunc in (np.add, np.multiply, np.maximum, np.minimum):
    RULES[_ufunc, "at"] = partial(_at, _ufunc.__name__)
    RULES[_ufunc, "reduceat"] = partial(_reduceat, _ufunc.__name__)


@rule_for(np.bincount)
def _bincount(x: Any, /, weights: Any = None, minlength: Any = 0) -> Traced:
    labels, length = as_indices(x), operator.index(minlength)
    if length < 0:
        raise ValueError("'minlength' must not be negative")
    if labels.ndim != 1 or (weights is not None and np.shape(weights) != labels.shape):
        raise ValueError("np.bincount needs a vector of labels, and any weights of the same length")
    if isinstance(labels, Symbolic) and labels.size and not length:
        detail = "np.bincount of traced labels has a length that depends on the data"
        raise TraceError(f"{detail}; give the number of bins as minlength")
    if isinstance(labels, np.ndarray) and labels.size:
        if labels.min() < 0:
            raise ValueError(f"np.bincount takes no negative label, but has {labels.min()}")
        length = max(length, int(labels.max()) + 1)
    given = {"x": lift(labels.astype(np.int32) if labels.dtype == MASK else labels)}
    given |= {} if weights is None else {"weights": lift(weights)}
    return step("bincount", given, length=length)


@rule_for(np.put_along_axis)
def _put_along_axis(arr: Any, indices: Any, values: Any, axis: Any) -> None:
    x, axis = along_axis(arr, axis)
    index: list[Any] = list(np.indices(x.shape, sparse=True))
    index[axis] = lane_indices(x, indices, axis)
    written = set_value(x, tuple(index), values)
    write_at("np.put_along_axis", arr, lambda whole: written.reshape(whole.shape))


@rule_for(np.put)
def _put(a: Any, ind: Any, v: Any, mode: Any = "raise") -> None:
    x, values = along_axis(a, None)[0], along_axis(v, None)[0]
    places = in_mode(ind, x.size, mode).ravel()
    if not values.size:
        return
    if values.size not in (1, places.size):
        values = values[np.arange(places.size) % values.size]
    write_at("np.put", a, lambda whole: set_value(x, places, values).reshape(whole.shape))
