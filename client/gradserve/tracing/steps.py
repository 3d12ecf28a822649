"""Records single steps, and turns what they are given into operands."""

import sys
from collections.abc import Callable, Mapping
from typing import Any, TypeVar

import numpy as np

from gradserve.tracing.inference import result_types
from gradserve.tracing.trace import Trace
from gradserve.tracing.values import RULES, Symbolic, Traced, is_scalar, starts_as_array
from gradserve_core.dtypes import MASK, NAMES, UINT64, DType, kind_of, promote, unsupported_dtype
from gradserve_core.errors import TraceError

Rule = TypeVar("Rule", bound=Callable[..., Any])
# Exactly these: NumPy's own scalars have a dtype, and are not weak.
NUMBERS = (bool, int, float)


def rule_for(*keys: object) -> Callable[[Rule], Rule]:
    def register(rule: Rule) -> Rule:
        RULES.update(dict.fromkeys(keys, rule))
        return rule

    return register


def step(op: str, given: Mapping[str, Any], /, **options: Any) -> Traced:
    """`given` has its operands: traced values, numbers, or a list of traced values."""
    trace, named, reads = active_trace(), dict(given), []
    shape, dtype = result_types(op, given, options)[0]
    for key, each in given.items():
        if isinstance(each, Traced):
            named[key] = name = each.name
            reads.append(name)
        elif type(each) is list:
            named[key] = [part.name for part in each]
            reads += named[key]
    return Traced(trace, trace.step(op, named | options, reads), shape, dtype)


def lift(value: Any) -> Traced:
    """Anything that is not traced yet becomes an input."""
    trace = active_trace()
    if isinstance(value, Traced):
        if value.recorder is not trace:
            raise TraceError(f"{value!r} is left over from another call; do not keep traced values")
        return value
    tensor: Any = value if isinstance(value, Symbolic) else _array(value)
    if tensor.dtype not in NAMES:
        raise unsupported_dtype("a constant", tensor.dtype.name)
    constant = Traced(trace, trace.constant(tensor), tensor.shape, tensor.dtype)
    constant.is_constant = True
    return constant.as_array(starts_as_array(value))


def converted(x: Traced, dtype: DType) -> Traced:
    if dtype == MASK:
        return step("not_equal", {"x": x, "y": 0})
    if dtype not in NAMES:
        raise unsupported_dtype("astype's result", dtype.name)
    return step("astype", {"x": x}, dtype=dtype.name)


def operands(*values: Any) -> tuple[list[Any], DType]:
    """Traced values and numbers, and the dtype that they promote to."""
    given: list[Any] = [
        each if isinstance(each, Symbolic) or type(each) in (*NUMBERS, complex) else _array(each)
        for each in values
    ]
    dtype = promote(*[0.0 if is_weak(each) else getattr(each, "dtype", each) for each in given])
    for place, each in enumerate(given):
        # A step has no complex numbers among its operands, so those go as tensors.
        if type(each) is complex:
            given[place] = lift(np.asarray(each, dtype))
        elif is_weak(each) and each.dtype != dtype:
            given[place] = converted(lift(each), dtype)
        else:
            given[place] = operand(each, dtype) if type(each) in NUMBERS else lift(each)
    return given, dtype


def operand(value: Any, dtype: DType) -> Any:
    """A traced value, or a number that the wire can carry, for a step that computes in `dtype`."""
    if _is_scalar_of(value, dtype):
        value = value.item()
    if type(value) not in NUMBERS:
        return lift(value)
    if type(value) is not int or -(2**63) <= value < 2**63:
        return value
    if dtype == UINT64 and 0 <= value < 2**64:
        return lift(np.uint64(value))
    if kind_of(dtype) == "i":
        raise TraceError(f"an integer of over 63 bits does not fit {dtype}; use a float")
    return float(value)


def elementwise(op: str, *values: Any) -> Traced:
    if not (is_ready := all(map(_is_ready, values))):
        values = _with_numbers(values)
    if is_ready or all(map(_is_ready, values)):
        return step(op, dict(zip("xyz", values, strict=False)))
    result = step(op, dict(zip("xyz", operands(*values)[0], strict=False)))
    return weak_if_all_are(result, values)


def _with_numbers(values: tuple[Any, ...]) -> tuple[Any, ...]:
    """Turns NumPy's scalars into numbers where a stand-in has their dtype, so nothing is lost.

    A loop over the elements of a plain array would otherwise send each as a tensor of its own.
    """
    dtypes = [each.dtype for each in values if isinstance(each, Symbolic) and not is_weak(each)]
    return tuple(
        each.item() if dtypes and _is_scalar_of(each, dtypes[0]) else each for each in values
    )


def _is_scalar_of(value: Any, dtype: DType) -> bool:
    return isinstance(value, np.floating | np.signedinteger) and value.dtype == dtype


def _is_ready(value: Any) -> bool:
    """Whether it is an operand as it stands. That is usual, and saves a third of a step's time."""
    if type(value) is Traced:
        return not value.is_weak and value.recorder is Trace.active()
    return type(value) is float or (type(value) is int and abs(value) < 2**63)


def is_weak(value: object) -> bool:
    return isinstance(value, Traced) and value.is_weak


def weak_if_all_are(result: Traced, values: Any) -> Traced:
    """What is computed from Python's numbers alone is weak, as those are."""
    if not result.shape and result.dtype == np.float64:
        result.is_weak = all(type(each) in NUMBERS or is_weak(each) for each in values)
    return result


def stand_in(value: Any) -> Any:
    """Has the value's shape in no memory, for NumPy to work out a view's shape on."""
    return np.False_ if is_scalar(value) else np.broadcast_to(np.False_, value.shape)


def active_trace() -> Trace:
    if (trace := Trace.active()) is None:
        raise TraceError("a resident tensor can be computed with only inside a traced function")
    return trace


def _array(value: Any) -> Any:
    if np.ma.isMaskedArray(value):
        raise TraceError("a masked array cannot be traced; pass its .filled(value)")
    if _needs_gradient(value):
        detail = "a tensor that needs a gradient must be an argument, or in a dict, list or tuple"
        raise TraceError(f"{detail} that is one; for a module's, pass dict(its.named_parameters())")
    array = np.asarray(value)
    return array if array.dtype.isnative else array.astype(array.dtype.newbyteorder("="))


def _needs_gradient(value: Any) -> bool:
    if isinstance(value, list | tuple):
        return any(_needs_gradient(each) for each in value if type(each) not in NUMBERS)
    torch = sys.modules.get("torch")
    # In PyTorch's forward mode, a tensor has a tangent without requiring a gradient.
    if torch and isinstance(value, torch.Tensor):
        return value.requires_grad or torch.autograd.forward_ad.unpack_dual(value)[1] is not None
    return not getattr(value, "stop_gradient", True)
