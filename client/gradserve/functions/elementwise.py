"""Elementwise functions, logsumexp and softmax."""

from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_index

from gradserve.tracing.rules import reductions
from gradserve.tracing.steps import elementwise, lift, step
from gradserve.tracing.values import Symbolic
from gradserve_core.dtypes import promote
from gradserve_core.primitives import formulas


def logsumexp(x: Any, axis: Any = None, *, keepdims: bool = False) -> Any:
    """`log(sum(exp(x)))`, without overflow."""
    if isinstance(x, Symbolic):
        return reductions.reduction("logsumexp", x, axis, keepdims)
    shift = np.nan_to_num(np.max(_floating(x), axis, keepdims=True, initial=-np.inf), True, 0, 0, 0)
    with np.errstate(divide="ignore"):
        result = np.log(np.sum(np.exp(x - shift), axis, keepdims=True)) + shift
    return result if keepdims else np.squeeze(result, axis)[()]


def sigmoid(x: Any) -> Any:
    """`1 / (1 + exp(-x))`, without overflow."""
    if isinstance(x, Symbolic):
        return elementwise("sigmoid", x)
    return formulas.sigmoid(_floating(x))


def softmax(x: Any, axis: int = -1) -> Any:
    """`exp(x) / sum(exp(x))` along the axis, without overflow."""
    if isinstance(x, Symbolic):
        axis = normalize_axis_index(axis, x.ndim)
        return step("softmax", {"x": lift(x)}, axis=axis)
    weights = np.exp(_floating(x) - np.max(_floating(x), axis, keepdims=True))
    return weights / weights.sum(axis, keepdims=True)


def _floating(x: Any) -> Any:
    return np.asarray(x, promote(np.asarray(x).dtype, 1.0))
