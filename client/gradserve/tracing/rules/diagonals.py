"""NumPy's diagonals and triangles, as steps. A diagonal is a slice of the flattened matrix."""

import math
import operator
from typing import Any

import numpy as np

from gradserve.tracing.rules.copies import copied
from gradserve.tracing.rules.creation import filled
from gradserve.tracing.rules.repeating import resize
from gradserve.tracing.rules.shapes import read_only, reshaped
from gradserve.tracing.steps import lift, rule_for, stand_in
from gradserve.tracing.values import RULES, Traced


def _places(offset: int, columns: int, count: int) -> slice:
    start = offset if offset >= 0 else -offset * columns
    return slice(start, start + count * (columns + 1), columns + 1)


@rule_for(np.diagonal)
def _diagonal(a: Any, offset: int = 0, axis1: int = 0, axis2: int = 1) -> Traced:
    x, offset = lift(a), operator.index(offset)
    count = np.diagonal(stand_in(x), offset, axis1, axis2).shape[-1]

    def read(x: Any) -> Traced:
        x = np.moveaxis(x, (axis1, axis2), (-2, -1))
        flat = reshaped(x, (*x.shape[:-2], math.prod(x.shape[-2:])))
        return copied(flat[..., _places(offset, x.shape[-1], count)])

    return read_only(x, read, "np.diagonal")


RULES[np.linalg.diagonal] = lambda x, *, offset=0: _diagonal(x, offset, -2, -1)


@rule_for(np.diagflat)
def _diagflat(v: Any, k: int = 0) -> Traced:
    x, k = lift(v), operator.index(k)
    order = x.size + abs(k)
    flat = filled((order * order,), 0, x.dtype)
    flat[_places(k, order, x.size)] = reshaped(x, (x.size,))
    return copied(reshaped(flat, (order, order)), "C")


@rule_for(np.diag)
def _diag(v: Any, k: int = 0) -> Traced:
    if (x := lift(v)).ndim not in (1, 2):
        raise ValueError("Input must be 1- or 2-d.")
    return _diagflat(x, k) if x.ndim == 1 else _diagonal(x, k)


@rule_for(np.fill_diagonal)
def _fill_diagonal(a: Any, val: Any, wrap: bool = False) -> None:
    x = lift(a)
    if x.ndim < 2 or (x.ndim > 2 and len(set(x.shape)) > 1):
        raise ValueError("np.fill_diagonal needs a matrix, or axes that are all of one length")
    stride = sum(x.shape[1] ** power for power in range(x.ndim))
    places = slice(0, None if wrap or x.ndim > 2 else x.shape[1] ** 2, stride)
    flat, values = reshaped(x, (x.size,)), lift(val)
    if values.size:
        flat[places] = resize(values, len(range(x.size)[places]))
    RULES["overwrite"](a, reshaped(flat, x.shape), "np.fill_diagonal")


def _below(x: Traced, k: int) -> Any:
    """The mask of np.tri. It is made on the server, so that only two ranges are sent."""
    if not x.ndim:
        raise ValueError("a triangle needs an array with at least one axis")
    rows, columns = (x.shape * 2)[-2:]
    return lift(np.arange(rows)[:, None]) >= np.arange(columns) - k


RULES[np.tril] = lambda m, k=0: np.where(_below(x := lift(m), k), x, False)
RULES[np.triu] = lambda m, k=0: np.where(_below(x := lift(m), k - 1), False, x)
