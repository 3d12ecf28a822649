"""Weighted means, covariances, finite differences and summaries, in terms of other rules."""

from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_tuple

from gradserve.tracing.rules.copies import astype
from gradserve.tracing.rules.reductions import floating, widened
from gradserve.tracing.steps import elementwise, lift, rule_for
from gradserve.tracing.values import RULES
from gradserve_core.dtypes import promote


@rule_for(np.average)
def _average(
    a: Any, axis: Any = None, weights: Any = None, returned: bool = False, *, keepdims: bool = False
) -> Any:
    x: Any = lift(a)
    if weights is None:
        mean = np.mean(x, axis, keepdims=keepdims)
        return (mean, np.full_like(mean, x.size / max(1, mean.size))) if returned else mean
    given = lift(weights)
    dtype = promote(floating(x.dtype), given.dtype)
    wide: Any = widened(given)
    if given.shape != x.shape:
        if axis is None:
            raise TypeError("np.average needs an axis when the shapes of a and weights differ")
        axes = normalize_axis_tuple(axis, x.ndim)
        if given.shape != tuple(x.shape[each] for each in axes):
            raise ValueError(f"weights has shape {given.shape}, which is not a's along axis {axis}")
        shape = [size if each in axes else 1 for each, size in enumerate(x.shape)]
        wide = wide.transpose(np.argsort(axes)).reshape(shape)
    total = np.sum(wide, axis, keepdims=keepdims)
    mean = astype(np.sum(widened(x) * wide, axis, keepdims=keepdims) / total, dtype, copy=False)
    return (mean, np.broadcast_to(total, mean.shape).astype(dtype)[()]) if returned else mean


def _variables(m: Any, y: Any, rowvar: bool, dtype: Any) -> tuple[Any, Any]:
    """A matrix with a row for each variable, and the dtype of its covariances."""
    parts: list[Any] = [lift(each) for each in (m, y) if each is not None]
    if any(each.ndim > 2 for each in parts):
        raise ValueError("a covariance takes arrays with two axes at most")
    dtype = dtype or promote(*(each.dtype for each in parts), np.dtype("f8"))
    rows = [widened(np.atleast_2d(each)) for each in parts]
    is_turned = [not rowvar and parts[0].ndim == 2, not rowvar and len(rows[-1]) != 1]
    rows = [each.T if flag else each for each, flag in zip(rows, is_turned, strict=False)]
    return rows[0] if y is None else np.concatenate(rows), dtype


def _weights(name: str, given: Any, count: int) -> Any:
    if (weights := widened(given)).shape != (count,):
        raise RuntimeError(f"{name} has shape {weights.shape}, but there are {count} observations")
    if isinstance(given, np.ndarray | list | tuple):
        if np.any(np.asarray(given) < 0):
            raise ValueError(f"{name} cannot be negative")
        if name == "fweights" and np.any(np.asarray(given) % 1):
            raise TypeError("fweights must be whole numbers")
    return weights


@rule_for(np.cov)
def _cov(
    m: Any,
    y: Any = None,
    rowvar: bool = True,
    bias: bool = False,
    ddof: int | None = None,
    fweights: Any = None,
    aweights: Any = None,
    *,
    dtype: Any = None,
) -> Any:
    (x, dtype), ddof = _variables(m, y, rowvar, dtype), int(not bias) if ddof is None else ddof
    count = x.shape[1]
    if fweights is None and aweights is None:
        x = x - np.mean(x, 1, keepdims=True)
        weighted, freedom = x, max(0, count - ddof)
    else:
        frequency = 1 if fweights is None else _weights("fweights", fweights, count)
        importance = 1 if aweights is None else _weights("aweights", aweights, count)
        total = np.sum(weights := frequency * importance)
        x = x - np.sum(x * weights, 1, keepdims=True) / total
        weighted = x * weights
        freedom = np.maximum(0, total - ddof * np.sum(weights * importance) / total)
    return astype(np.squeeze(x @ np.conjugate(weighted).T / freedom), dtype)


@rule_for(np.corrcoef)
def _corrcoef(x: Any, y: Any = None, rowvar: bool = True, *, dtype: Any = None) -> Any:
    rows, dtype = _variables(x, y, rowvar, dtype)
    rows = rows - np.mean(rows, 1, keepdims=True)
    # Each row is scaled to length 1 first, so that no product overflows.
    rows = rows / np.linalg.vector_norm(rows, axis=1, keepdims=True)
    found = rows @ np.conjugate(rows).T
    if found.dtype.kind != "c":
        found = np.clip(found, -1, 1)
    return astype(np.squeeze(found), dtype)[()]


@rule_for(np.trapezoid)
def _trapezoid(y: Any, x: Any = None, dx: Any = 1.0, axis: int = -1) -> Any:
    heights: Any = lift(y)
    if x is not None and np.ndim(x) == 1:
        shape = [1] * heights.ndim
        shape[axis] = max(0, len(x) - 1)
        dx = np.diff(lift(x)).reshape(shape)
    elif x is not None:
        dx = np.diff(lift(x), axis=axis)
    before = (slice(None),) * (axis % heights.ndim)
    # Halving first keeps the sum of two large heights finite.
    means = heights[*before, 1:] / 2.0 + heights[*before, :-1] / 2.0
    return np.sum(dx * means, axis)


@rule_for(np.gradient)
def _gradient(f: Any, *spacings: Any, axis: Any = None, edge_order: int = 1) -> Any:
    x = lift(f)
    axes = range(x.ndim) if axis is None else normalize_axis_tuple(axis, x.ndim)
    if len(spacings) <= 1 and not any(map(np.ndim, spacings)):
        spacings = (spacings or (1.0,)) * len(axes)
    if len(spacings) != len(axes):
        raise TypeError(f"np.gradient has {len(spacings)} spacings for {len(axes)} axes")
    if edge_order not in (1, 2):
        raise ValueError(f"edge_order must be 1 or 2, not {edge_order}")
    found = []
    wide: Any = widened(x)
    for each, spacing in zip(axes, spacings, strict=True):
        slopes = _slopes(np.moveaxis(wide, each, -1), spacing, edge_order)
        found.append(astype(np.moveaxis(slopes, -1, each), floating(x.dtype)))
    return found[0] if len(found) == 1 else tuple(found)


def _slopes(y: Any, spacing: Any, edge_order: int) -> Any:
    """At each point, the slope of the parabola through it and its two neighbours."""
    if (length := y.shape[-1]) <= edge_order:
        raise ValueError(f"np.gradient needs {edge_order + 1} elements along an axis, not {length}")
    if np.shape(spacing) not in ((), (length,)):
        raise ValueError(f"a spacing must be a number, or the {length} places along its axis")
    gaps: Any = np.diff(widened(spacing)) if np.ndim(spacing) else widened(spacing)
    gaps = np.broadcast_to(gaps, (length - 1,))
    chords = np.diff(y) / gaps
    bends = np.diff(chords) / (gaps[:-1] + gaps[1:])
    first, last = chords[..., :1], chords[..., -1:]
    if edge_order == 2:
        first, last = first - bends[..., :1] * gaps[0], last + bends[..., -1:] * gaps[-1]
    inner = (chords[..., :-1] * gaps[1:] + chords[..., 1:] * gaps[:-1]) / (gaps[:-1] + gaps[1:])
    return np.concatenate([first, inner, last], -1)


@rule_for("scipy.stats.zscore")
def _zscore(a: Any, axis: Any = 0, ddof: int = 0) -> Any:
    x: Any = widened(a := lift(a))
    spread = np.std(x, axis, ddof=ddof, keepdims=True)
    # A constant lane has no scores, even if its mean was rounded.
    scores = np.where(spread == 0, np.nan, (x - np.mean(x, axis, keepdims=True)) / spread)
    return astype(scores, floating(a.dtype), copy=False)


@rule_for("scipy.stats.gmean")
def _gmean(a: Any, axis: Any = 0, *, weights: Any = None, keepdims: bool = False) -> Any:
    given = [lift(each) for each in (a, weights) if each is not None]
    mean = _average(np.log(widened(given[0])), axis, weights, keepdims=keepdims)
    return astype(np.exp(mean), promote(*(each.dtype for each in given), 1.0), copy=False)


@rule_for("scipy.stats.entropy")
def _entropy(
    pk: Any, qk: Any = None, base: Any = None, axis: Any = 0, *, keepdims: bool = False
) -> Any:
    if isinstance(base, int | float) and base <= 0:
        raise ValueError("`base` must be a positive number or `None`")
    given = [lift(each) for each in (pk, qk) if each is not None]
    p, *q = (x / np.sum(x, axis, keepdims=True) for x in np.broadcast_arrays(*map(widened, given)))
    terms = RULES["scipy.special.rel_entr"](p, *q) if q else elementwise("entr", p)
    # An outcome that cannot happen has an infinite slope, which would spoil all the others.
    total = np.sum(np.where(p == 0, 0, terms), axis, keepdims=keepdims)
    total = total if base is None else total / np.log(base)
    return astype(total, promote(*(each.dtype for each in given), 1.0), copy=False)
