"""Computes the documented error bound of each element of a gradient, which `compare` applies."""

import math
from collections.abc import Callable, Mapping
from typing import Any

import ml_dtypes
import numpy as np
from numpy.typing import NDArray

from gradserve_core.dtypes import DType

Gradients = Mapping[str, NDArray[Any]]


def error_bounds(
    op: str,
    arguments: Mapping[str, Any],
    exact: Gradients,
    dtype: DType,
    gradients_of: Callable[[Mapping[str, Any]], Gradients],
) -> dict[str, NDArray[Any]]:
    """Returns `eps * |exact| + (16 + 4 * sqrt(n)) * u * size + tiny` for each gradient.

    `arguments` are in float64, and `dtype` is that of the gradient being judged. `_sizes` gives
    `size` and `n`.
    """
    limits = ml_dtypes.finfo(dtype.newbyteorder("="))  # type: ignore[no-untyped-call]
    eps, u = float(limits.eps), 2.0**-52 if float(limits.eps) < 1e-10 else 2.0**-23
    tiny = float(limits.smallest_subnormal if dtype.name == "float16" else limits.smallest_normal)
    with np.errstate(all="ignore"):
        sizes, length = _sizes(op, arguments, exact, gradients_of)
        rounding = (16 + 4 * math.sqrt(length)) * u
        return {name: eps * abs(exact[name]) + rounding * sizes[name] + tiny for name in exact}


def _sizes(
    op: str,
    arguments: Mapping[str, Any],
    exact: Gradients,
    gradients_of: Callable[[Mapping[str, Any]], Gradients],
) -> tuple[Gradients, int]:
    """Returns what each element would be if none of its terms cancelled, and a lane's length.

    A lane is the elements that one scan or one reduction combines.
    """
    out_grad, axis = arguments["out_grad"], arguments.get("axis", arguments.get("dim"))
    if op == "topk":
        return {"x_grad": np.zeros(())}, 1
    if op in ("cumprod", "set_value"):
        magnitudes = {name: abs(arguments[name]) for name in ("x", "out_grad") if name in arguments}
        sizes = gradients_of({**arguments, **magnitudes})
        if op == "cumprod":
            return sizes, np.atleast_1d(out_grad).shape[axis]
        window = out_grad[arguments["index"]]
        # x's gradient is a copy, which has no terms to round.
        sizes = {**sizes, "x_grad": np.zeros(())}
        return sizes, window.size // max(1, exact.get("value_grad", window).size)
    size = abs(exact["x_grad"])
    if size.size and op in ("logsumexp", "frobenius_norm", "p_norm"):
        axis = -1 if axis is None and op == "p_norm" else axis
        is_all = axis in (None, []) or arguments.get("reduce_all") or arguments.get("asvector")
        axes = None if is_all or not size.ndim else tuple(np.atleast_1d(axis))
        size = size * np.where(size == 0, 0, _condition(op, arguments, axes))
    return {"x_grad": size}, size.size // max(1, out_grad.size)


def _condition(op: str, arguments: Mapping[str, Any], axes: tuple[int, ...] | None) -> Any:
    """Returns the factor by which the op magnifies a rounding error in x."""
    x, order = arguments["x"], arguments.get("porder", 2)
    if op == "logsumexp":
        return 1 + np.nan_to_num(x.max(axes, keepdims=True) - x)
    if order == 0 or math.isinf(order):
        return 1
    # This is computed in logarithms, since the norm itself may overflow.
    logs = np.log(abs(x))
    top = (order * logs).max(axes, keepdims=True)
    log_norm = (top + np.log(np.exp(order * logs - top).sum(axes, keepdims=True))) / order
    return max(abs(order), 1 / abs(order)) * (1 + abs(logs - log_norm))
