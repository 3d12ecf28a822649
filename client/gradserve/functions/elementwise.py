"""Elementwise functions, logsumexp and softmax."""

from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_index

from gradserve.tracing.rules import reductions
from gradserve.tracing.steps import elementwise, lift, step, weak_if_all_are
from gradserve.tracing.trees import flatten
from gradserve.tracing.values import Symbolic, Traced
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


def relu(x: Any) -> Any:
    """`maximum(x, 0)`, but with a slope of 0 at 0."""
    return np.where(np.less_equal(x, 0), 0, x)[()]


def stop_gradient(x: Any) -> Any:
    """The same tensor, or tree of tensors, with a derivative of 0."""
    leaves, structure = flatten(x)
    return structure.unflatten(map(_held_constant, leaves))


def _held_constant(x: Any) -> Any:
    if not isinstance(x, Traced):
        return x
    return weak_if_all_are(step("stop_gradient", {"x": lift(x)}), [x]).as_array(x.is_array)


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
