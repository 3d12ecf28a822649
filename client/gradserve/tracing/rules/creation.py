"""NumPy's ways to make an array from traced values, as steps."""

from collections.abc import Callable
from typing import Any

import numpy as np

from gradserve.tracing.rules.copies import astype, check_device, copied, in_order, laid_out
from gradserve.tracing.rules.joining import concatenate, stack
from gradserve.tracing.rules.shapes import reshaped, spread
from gradserve.tracing.steps import lift, operands, rule_for, step
from gradserve.tracing.values import RULES, Traced, holds_symbolic, is_scalar
from gradserve_core.dtypes import NAMES
from gradserve_core.errors import TraceError

# A smaller array is sent as it is, even if all its elements are equal.
FEWEST_ELEMENTS_SPARED = 256


class RaggedError(ValueError):
    pass


def assembled(value: Any) -> Traced:
    """What np.array makes of nested lists. In those, a Python number is not weak."""
    if not (isinstance(value, list | tuple) and holds_symbolic(value)):
        return lift(value)
    parts = [assembled(each) for each in value]
    if len(shapes := {each.shape for each in parts}) > 1:
        raise RaggedError(f"an array cannot be made of parts of shapes {sorted(shapes)}")
    return stack(parts)


def filled(shape: Any, value: Any, dtype: Any) -> Traced:
    """A new array of that value. If it is one number, it goes as a number, not as a tensor."""
    if holds_symbolic(value) or np.ndim(value) or np.dtype(dtype).kind not in "if":
        return copied(spread(astype(assembled(value), dtype), shape), "C")
    number = np.asarray(value).astype(dtype).item()
    return copied(spread(step("astype", {"x": number}, dtype=np.dtype(dtype).name), shape), "C")


def compacted(value: Any) -> Any:
    """A large plain array whose elements all have the same bits is made on the server."""
    if type(value) is not np.ndarray or value.size < FEWEST_ELEMENTS_SPARED:
        return value
    # An argument is read-only. It is data, so its contents should not change the steps.
    if value.dtype not in NAMES or value.itemsize > 8 or not value.flags.writeable:
        return value
    bits = value.view(f"u{value.itemsize}")
    is_uniform = bits.flat[0] == bits.flat[-1] and bits.min() == bits.max()
    return filled(value.shape, value.flat[0], value.dtype) if is_uniform else value


@rule_for(np.full)
def _full(
    shape: Any,
    fill_value: Any,
    dtype: Any = None,
    order: Any = "C",
    *,
    device: Any = None,
    like: Any = None,
) -> Traced:
    check_device(device)
    result = filled(shape, fill_value, lift(fill_value).dtype if dtype is None else dtype)
    return laid_out(result, order, result)


@rule_for(np.full_like)
def _full_like(
    a: Any,
    fill_value: Any,
    dtype: Any = None,
    order: Any = "K",
    subok: bool = True,
    shape: Any = None,
    *,
    device: Any = None,
) -> Traced:
    check_device(device)
    model = a if isinstance(a, np.ndarray) else lift(a)
    shape, dtype = model.shape if shape is None else shape, model.dtype if dtype is None else dtype
    return laid_out(filled(shape, fill_value, dtype), order, model)


def _like(number: int) -> Callable[..., Traced]:
    return lambda a, dtype=None, order="K", subok=True, shape=None, *, device=None: _full_like(
        a, number, dtype, order, subok, shape, device=device
    )


RULES[np.zeros_like] = RULES[np.empty_like] = _like(0)
RULES[np.ones_like] = _like(1)


@rule_for(np.array)
def _array(
    object: Any,
    dtype: Any = None,
    *,
    copy: bool | None = True,
    order: Any = "K",
    subok: bool = False,
    ndmin: int = 0,
    like: Any = None,
) -> Any:
    x = assembled(object)
    dtype = x.dtype if dtype is None else np.dtype(dtype)
    if dtype.kind == "O":
        raise TraceError("np.array cannot hold traced values as objects; keep them in a list")
    if copy or dtype != x.dtype or is_scalar(x):
        if copy is False:
            raise ValueError("Unable to avoid copy while creating an array as requested.")
        x = copied(astype(x, dtype, copy=False), order)
    x = in_order(x, order)
    return x[(None,) * (ndmin - x.ndim)] if ndmin > x.ndim else x


@rule_for(np.asarray, np.asanyarray)
def _asarray(
    a: Any,
    dtype: Any = None,
    order: Any = None,
    *,
    device: Any = None,
    copy: bool | None = None,
    like: Any = None,
) -> Any:
    check_device(device)
    return _array(a, dtype, copy=copy, order=order)


def _ordered(order: str) -> Callable[..., Any]:
    return lambda a, dtype=None, *, like=None: _array(a, dtype, copy=None, order=order, ndmin=1)


RULES[np.ascontiguousarray], RULES[np.asfortranarray] = _ordered("C"), _ordered("F")


def _joining_by_index(*usual: int) -> Callable[..., Traced]:
    """For np.r_ and np.c_. A first entry such as "0,2,1" overrides the usual three settings."""

    def rule(*entries: Any) -> Traced:
        given: list[str] = entries[0].split(",") if isinstance(entries[0], str) else []
        if given in (["r"], ["c"]):
            raise TraceError("np.r_ cannot make an np.matrix of traced values; use np.vstack")
        axis, rank, first = (*map(int, given), *usual[len(given) :])
        items = [np.r_[x] if isinstance(x, slice) else x for x in entries[bool(given) :]]
        found, dtype = operands(*items)
        parts = []
        for part in (astype(each, dtype, copy=False) for each in found):
            missing = max(rank - part.ndim, 0)
            before = first if first >= 0 else first + missing + 1
            before = min(before, missing)
            parts.append(reshaped(part, (1,) * before + part.shape + (1,) * (missing - before)))
        return concatenate(parts, axis)

    return rule


RULES["np.r_"], RULES["np.c_"] = _joining_by_index(0, 1, -1), _joining_by_index(-1, 2, 0)
