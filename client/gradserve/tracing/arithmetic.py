"""NumPy's elementwise functions and matrix products, as steps."""

import math
from functools import partial
from typing import Any

import numpy as np

from gradserve.tracing.steps import broadcast_shape, elementwise, lift, operands, rule_for, step
from gradserve.tracing.values import RULES, Traced, is_scalar
from gradserve_core.dtypes import MASK, NAMES, unsupported_dtype
from gradserve_core.errors import TraceError


def _ufunc(op: str, **kind: bool) -> Any:
    # Its own function, so that an option such as `where=` is refused.
    return lambda *values: elementwise(op, *values, **kind)


for _op in ("add", "subtract", "multiply", "negative", "power", "maximum", "minimum"):
    RULES[getattr(np, _op)] = _ufunc(_op)
for _op in ("divide", "exp", "expm1", "log", "log1p", "sqrt", "tanh"):
    RULES[getattr(np, _op)] = _ufunc(_op, floating=True)
for _op in ("equal", "not_equal", "less", "less_equal", "greater", "greater_equal"):
    RULES[getattr(np, _op)] = _ufunc(_op, mask=True)
RULES[np.square] = lambda x: lift(x) ** 2
RULES[np.log2] = lambda x: np.log(x) / math.log(2)
RULES[np.log10] = lambda x: np.log(x) / math.log(10)


@rule_for(np.absolute)
def _absolute(x: Any) -> Traced:
    x = lift(x)
    return step("abs", x.shape, np.zeros((), x.dtype).real.dtype, x=x)


@rule_for(np.positive)
def _same(x: Any) -> Traced:
    x = lift(x)
    return Traced(x.trace, x.name, x.shape, x.dtype)


RULES[np.copy] = lambda a: _same(a).as_array()
RULES["copy"] = lambda a: _same(a).as_array(not is_scalar(a))


@rule_for(np.astype)
def astype(value: Any, dtype: Any, *, copy: bool = True) -> Traced:
    x, dtype = lift(value), np.dtype(dtype)
    if dtype == x.dtype and not copy:
        return x
    if dtype == MASK:
        result = elementwise("not_equal", x, 0, mask=True)
    elif dtype in NAMES:
        result = step("astype", x.shape, dtype, x=x, dtype=NAMES[dtype])
    else:
        raise unsupported_dtype("astype's result", dtype.name)
    return result.as_array(not is_scalar(value))


@rule_for(np.logaddexp)
def _logaddexp(x: Any, y: Any) -> Any:
    (x, y), _ = operands(x, y)
    # One choice for both terms, or the gradient would be wrong where they are equal.
    is_first = x > y
    larger = np.where(is_first, x, y)
    gap = np.where(np.abs(larger) == np.inf, 0, np.where(is_first, y, x) - larger)
    return larger + np.log1p(np.exp(gap))


def _logical(op: str, is_bitwise: bool, *values: Any) -> Traced:
    given = [lift(value) for value in values]
    if is_bitwise and any(each.dtype != MASK for each in given):
        raise TraceError("&, | and ~ can be traced only on the results of comparisons")
    masks: list[Any] = [each if each.dtype == MASK else astype(each, MASK) for each in given]
    return elementwise(op, *(*masks, False)[:2], mask=True)


for _name, _op in [("and", "multiply"), ("or", "add"), ("not", "equal"), ("xor", "not_equal")]:
    RULES[getattr(np, f"logical_{_name}")] = partial(_logical, _op, False)
    RULES[getattr(np, f"bitwise_{_name}")] = partial(_logical, _op, True)


@rule_for(np.where)
def _where(condition: Any, x: Any, y: Any) -> Traced:
    condition, ((x, y), dtype) = lift(condition), operands(x, y)
    shape = broadcast_shape(condition, x, y)
    return step("where", shape, dtype, condition=condition, x=x, y=y).as_array()


@rule_for(np.clip)
def _clip(a: Any, a_min: Any = None, a_max: Any = None, *, min: Any = None, max: Any = None) -> Any:
    named = [("x", a), ("min", a_min), ("min", min), ("max", a_max), ("max", max)]
    given = {name: value for name, value in named if value is not None}
    found, dtype = operands(*given.values())
    return step("clip", broadcast_shape(*found), dtype, **dict(zip(given, found, strict=True)))


@rule_for(np.matmul)
def _matmul(x: Any, y: Any) -> Traced:
    found, dtype = operands(x, y)
    x, y = map(lift, found)
    if not (x.ndim and y.ndim) or x.shape[-1] != y.shape[-2:][0]:
        raise ValueError(f"matmul: shapes {x.shape} and {y.shape} do not multiply")
    stack = np.broadcast_shapes(x.shape[:-2], y.shape[:-2])
    return step("matmul", (*stack, *x.shape[-2:-1], *y.shape[-1:][: y.ndim - 1]), dtype, x=x, y=y)


@rule_for(np.dot)
def _dot(a: Any, b: Any) -> Traced:
    if np.ndim(b) > 2:
        raise TraceError("np.dot cannot be traced with a stack of matrices on its right; use @")
    return _matmul(a, b) if np.ndim(a) and np.ndim(b) else elementwise("multiply", a, b)
