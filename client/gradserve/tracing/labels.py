"""Follows what would be a pandas object or an np.matrix if the function ran on plain arrays.

Those give NumPy's calls other meanings: pandas aligns labels and skips NaN, and a matrix's `*` is a
product. A call is traced where it means the same as for arrays, and is refused where it may not.
"""

import sys
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple, NoReturn

import numpy as np

from gradserve_core.errors import TraceError

# These give a plain array for a pandas object, or only tell of its shape.
_PLAIN: tuple[object, ...] = (np.where, np.dot, np.concatenate, np.stack, np.ravel, np.diff)
_PLAIN += (np.linalg.norm, np.linalg.vector_norm, np.shape, np.ndim, np.size, np.expand_dims)
_PLAIN += (np.zeros_like, np.ones_like, np.full_like, np.reshape, np.broadcast_to, np.copy)
_REDUCING = (np.sum, np.mean, np.prod, np.max, np.min, np.amax, np.amin, np.var, np.std)
_KEEPING = (np.clip, np.astype, np.cumsum, np.cumprod, "copy", "astype")


class Labels(NamedTuple):
    """`axes` has a pandas index for each axis, and is None for a matrix."""

    axes: tuple[Any, ...] | None
    has_gaps: bool = False


class Labelled:
    """A stand-in, which has labels if it stems from a pandas object or a matrix."""

    labels: Labels | None = None


def labels_of(value: object) -> Labels | None:
    if isinstance(value, Labelled):
        return value.labels
    if isinstance(value, np.matrix):
        return Labels(None)
    pandas = sys.modules.get("pandas")
    if pandas and isinstance(value, pandas.Series | pandas.DataFrame):
        return Labels(tuple(value.axes), bool(value.isna().to_numpy().any()))
    return None


def labels_after(
    key: object, title: str, arguments: Sequence[Any], options: Mapping[str, Any]
) -> Labels | None:
    """Those of a call's result. `key` is the call's, as in `RULES`."""
    if not any(found := list(map(labels_of, arguments))):
        return None
    given = [each for each in found if each]
    if any(each.axes is None for each in given):
        return _of_matrix(key, title, arguments, options)
    axes, has_gaps = (
        max((each.axes or () for each in given), key=len),
        any(x.has_gaps for x in given),
    )
    if key is np.matmul:
        left, right = (each.axes if each and each.axes else (None,) for each in found)
        _check_aligned(title, left[-1:], right[:1])
        kept = (*left[:-1], *right[1:])
        return Labels(kept, has_gaps) if kept else None
    if key in _PLAIN:
        return None
    if has_gaps and key in (*_REDUCING, np.cumsum, np.cumprod):
        _refuse(title, "pandas would skip its missing values")
    if key in _REDUCING:
        axis = options.get("axis", arguments[1] if len(arguments) > 1 else None)
        return Labels((axes[1 - axis % 2],)) if len(axes) == 2 and isinstance(axis, int) else None
    if key in (np.cumsum, np.cumprod) and len(axes) == 2 and not arguments[1:] and not options:
        _refuse(title, "pandas would run down each column")
    if isinstance(key, np.ufunc) or key in _KEEPING:
        for each in given:
            _check_aligned(title, each.axes or (), axes[-len(each.axes or ()) :])
        return Labels(axes, has_gaps)
    if key is np.transpose:
        return Labels(axes[::-1], has_gaps)
    if key is np.flip:
        return Labels(tuple(each[::-1] for each in axes), has_gaps) if len(axes) == 1 else None
    if key in ("getitem", "setitem") and found[0]:
        labels = _indexed(title, found[0], arguments[1])
        return labels if key == "getitem" else None
    return None


def labelled(result: Any, labels: Labels, title: str) -> Any:
    if isinstance(result, tuple):
        return tuple(labelled(each, labels, title) for each in result)
    # A matrix times a vector is a matrix of one row.
    result = result[None] if labels.axes is None and result.ndim == 1 else result
    result.labels = labels
    return result


def _indexed(title: str, labels: Labels, index: object) -> Labels | None:
    """A slice goes by position in pandas too. An integer is a label, if it can be one."""
    axes = labels.axes or ()
    if isinstance(index, slice):
        return labels._replace(axes=(axes[0][index], *axes[1:]))
    if isinstance(index, int | np.integer) and index in axes[-1]:
        is_its_position = len(axes) == 1 and axes[0].get_indexer_for([index]).tolist() == [index]
        if not is_its_position:
            _refuse(title, "pandas would go by its labels")
    return None


def method_options(
    name: str, labels: Labels, arguments: Sequence[Any], options: Mapping[str, Any]
) -> dict[str, Any]:
    """A method's keyword arguments, with the defaults in which pandas differs from NumPy."""
    defaults: dict[str, Any] = {"ddof": 1} if labels.axes and name in ("std", "var") else {}
    has_axis = name in ("cumsum", "cumprod") or getattr(np, name, None) in _REDUCING
    if has_axis and not arguments and len(labels.axes or ()) == 2:
        defaults["axis"] = 0
    return defaults | dict(options)


def _check_aligned(title: str, some: Sequence[Any], others: Sequence[Any]) -> None:
    for one, other in zip(some, others, strict=True):
        if one is not None and other is not None and not one.equals(other):
            _refuse(title, "pandas would align its operands, whose labels differ")


def _refuse(title: str, why: str) -> NoReturn:
    detail = f"{title} cannot be traced here, since {why}"
    raise TraceError(f"{detail}; call .to_numpy() on the Series or DataFrame that it stems from")


def _of_matrix(
    key: object, title: str, arguments: Sequence[Any], options: Mapping[str, Any]
) -> Labels | None:
    ranks = (
        [np.ndim(each) for each in arguments] if isinstance(key, np.ufunc) or key is np.dot else []
    )
    is_whole = len(arguments) == 1 and not options
    if key in (np.shape, np.ndim, np.size) or (is_whole and key in (*_REDUCING, np.linalg.norm)):
        return None
    is_product = key is np.power or (key is np.multiply and 0 not in ranks)
    if key in (np.transpose, np.clip, np.astype, "copy", "astype") or (ranks and not is_product):
        return Labels(None)
    detail = f"{title} cannot be traced on an np.matrix, for which it may mean something else"
    raise TraceError(f"{detail}; make an array of it with np.asarray")
