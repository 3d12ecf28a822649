"""Records single steps, and works out the shapes and dtypes that a traced function can see."""

from collections.abc import Callable
from typing import Any, TypeVar

import numpy as np

from gradserve.tracing.trace import Trace
from gradserve.tracing.values import RULES, Symbolic, Traced, is_scalar, starts_as_array
from gradserve_core.dtypes import INTEGERS, MASK, NAMES, DType, Shape, promote, unsupported_dtype
from gradserve_core.errors import TraceError

Rule = TypeVar("Rule", bound=Callable[..., Any])
# Exactly these: NumPy's own scalars have a dtype, and are not weak.
NUMBERS = (bool, int, float)


def rule_for(*keys: object) -> Callable[[Rule], Rule]:
    def register(rule: Rule) -> Rule:
        RULES.update(dict.fromkeys(keys, rule))
        return rule

    return register


def step(op: str, shape: Shape, dtype: DType, /, **arguments: Any) -> Traced:
    trace = _trace()
    reads = [each.name for each in arguments.values() if isinstance(each, Traced)]
    named = {
        key: each.name if isinstance(each, Traced) else each for key, each in arguments.items()
    }
    return Traced(trace, trace.step(op, named, reads), shape, dtype)


def list_step(op: str, shape: Shape, dtype: DType, x: list[Traced], **options: Any) -> Traced:
    names = [each.name for each in x]
    return Traced(_trace(), _trace().step(op, {"x": names, **options}, names), shape, dtype)


def lift(value: Any) -> Traced:
    """Anything that is not traced yet becomes an input."""
    trace = _trace()
    if isinstance(value, Traced):
        if value.trace is not trace:
            raise TraceError(f"{value!r} is left over from another call; do not keep traced values")
        return value
    tensor: Any = value if isinstance(value, Symbolic) else _array(value)
    if tensor.dtype not in NAMES:
        if tensor.dtype == MASK:
            return step("not_equal", tensor.shape, MASK, x=lift(tensor.astype("f2")), y=0)
        if not np.can_cast(tensor.dtype, "i8"):
            raise unsupported_dtype("a constant", tensor.dtype.name)
        tensor = tensor.astype("i8")
    constant = Traced(trace, trace.constant(tensor), tensor.shape, tensor.dtype)
    constant.is_constant = True
    return constant.as_array(starts_as_array(value))


def operands(*values: Any) -> tuple[list[Any], DType]:
    """Traced values and numbers, and the dtype that they promote to."""
    given: list[Any] = [
        each if isinstance(each, Symbolic) or type(each) in (*NUMBERS, complex) else _array(each)
        for each in values
    ]
    dtype = promote(*[getattr(each, "dtype", each) for each in given])
    for place, each in enumerate(given):
        # The wire has no complex number and no small integer, so those go in the result's dtype.
        if type(each) is complex or (type(each) is np.ndarray and _is_small_integer(each.dtype)):
            given[place] = lift(np.asarray(each, dtype))
        else:
            given[place] = operand(each, dtype)
    return given, dtype


def operand(value: Any, dtype: DType) -> Any:
    """A traced value, or a number that the wire can carry, for a step that computes in `dtype`."""
    if type(value) not in NUMBERS:
        return lift(value)
    if type(value) is not int or -(2**63) <= value < 2**63:
        return value
    if dtype in INTEGERS:
        raise TraceError(f"an integer of over 63 bits does not fit {dtype}; use a float")
    return float(value)


def elementwise(op: str, *values: Any, floating: bool = False, mask: bool = False) -> Traced:
    found, dtype = operands(*values)
    dtype = MASK if mask else promote(dtype, 1.0) if floating else dtype
    return step(op, broadcast_shape(*found), dtype, **dict(zip("xy", found, strict=False)))


def broadcast_shape(*values: Any) -> Shape:
    shapes = {each.shape for each in values if isinstance(each, Traced)} - {()}
    return shapes.pop() if len(shapes) == 1 else np.broadcast_shapes(*shapes)


def stand_in(value: Any) -> Any:
    """Has the value's shape in no memory, for NumPy to work out a view's shape on."""
    return np.False_ if is_scalar(value) else np.broadcast_to(np.False_, value.shape)


def _trace() -> Trace:
    if (trace := Trace.active()) is None:
        raise TraceError("a resident tensor can be computed with only inside a traced function")
    return trace


def _array(value: Any) -> Any:
    if np.ma.isMaskedArray(value):
        raise TraceError("a masked array cannot be traced; pass its .filled(value)")
    if _needs_gradient(value):
        raise TraceError("a tensor that needs a gradient must be a positional argument of its own")
    array = np.asarray(value)
    return array if array.dtype.isnative else array.astype(array.dtype.newbyteorder("="))


def _needs_gradient(value: Any) -> bool:
    if isinstance(value, list | tuple):
        return any(_needs_gradient(each) for each in value if type(each) not in NUMBERS)
    return getattr(value, "requires_grad", False) or not getattr(value, "stop_gradient", True)


def _is_small_integer(dtype: DType) -> bool:
    return dtype.kind in "iu" and dtype not in INTEGERS
