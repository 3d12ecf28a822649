"""NumPy's copies and conversions, as steps."""

from typing import Any

import numpy as np

from gradserve.tracing.steps import converted, lift, rule_for, weak_if_all_are
from gradserve.tracing.values import Traced, is_contiguous, is_scalar


@rule_for(np.positive)
def _same(x: Any) -> Traced:
    x = lift(x)
    return weak_if_all_are(Traced(x.recorder, x.name, x.shape, x.dtype), [x])


def laid_out(result: Traced, order: Any, model: Any) -> Traced:
    """Notes a new array's memory order, which only decides whether its reshapes are views."""
    order = "K" if order is None else order
    if str(order).upper() not in ("C", "F", "A", "K"):
        raise ValueError(f"order must be one of 'C', 'F', 'A', or 'K' (got {order!r})")
    result.is_contiguous = order in "Cc" or (order not in "Ff" and is_contiguous(model))
    return result


def check_device(device: Any) -> None:
    if device not in (None, "cpu"):
        raise ValueError(f'Device not understood. Only "cpu" is allowed, but received: {device}')


def check_cast(given: Any, wanted: Any, casting: Any) -> None:
    if not np.can_cast(given, wanted, casting):
        detail = f"Cannot cast array data from {given!r} to {wanted!r}"
        raise TypeError(f"{detail} according to the rule {casting!r}")


@rule_for(np.copy)
def copied(a: Any, order: Any = "K", subok: bool = False) -> Traced:
    x = lift(a)
    return laid_out(Traced(x.recorder, x.name, x.shape, x.dtype).as_array(), order, a)


@rule_for("copy")
def _copy_method(a: Any, order: Any = "C") -> Traced:
    return laid_out(_same(a).as_array(not is_scalar(a)), order, a)


@rule_for(np.astype)
def astype(value: Any, dtype: Any, *, copy: bool = True, device: Any = None) -> Traced:
    check_device(device)
    x, dtype = lift(value), np.dtype(dtype)
    if dtype == x.dtype and not (copy or x.is_weak):
        return x
    return laid_out(converted(x, dtype).as_array(not is_scalar(value)), "K", value)


@rule_for("astype")
def _astype_method(
    a: Any,
    dtype: Any,
    order: Any = "K",
    casting: Any = "unsafe",
    subok: bool = True,
    copy: bool = True,
) -> Traced:
    if casting != "unsafe":
        check_cast(a.dtype, np.dtype(dtype), casting)
    result = astype(a, dtype, copy=copy)
    return in_order(result, order) if result is a else laid_out(result, order, a)


def in_order(x: Traced, order: Any) -> Traced:
    """The array itself if it has that memory order, and otherwise a copy that has."""
    if order in (None, "K", "A") or (is_contiguous(x) and (order == "C" or x.ndim < 2)):
        return x
    return copied(x, order).perhaps_viewing(x)
