"""NumPy's elementwise functions that are not ufuncs."""

import math
import operator
from typing import Any

import numpy as np

from gradserve.tracing.rules.elementwise import floating, in_dtype
from gradserve.tracing.steps import elementwise, lift, operands, rule_for, step, weak_if_all_are
from gradserve.tracing.values import RULES, Symbolic, Traced, View
from gradserve_core.dtypes import MASK, has_gradient, kind_of, promote, tangent_dtype
from gradserve_core.errors import TraceError
from gradserve_core.primitives.formulas import float_limits


@rule_for(np.where)
def _where(condition: Any, x: Any = None, y: Any = None, /) -> Any:
    if x is None or y is None:
        detail = "np.where(mask) cannot be traced, since its shape depends on the mask's elements"
        raise TraceError(f"{detail}; write np.where(mask, x, y)")
    (chosen, other), _ = operands(x, y)
    result = step("where", {"condition": lift(condition), "x": chosen, "y": other})
    return weak_if_all_are(result, (x, y)).as_array()


@rule_for(np.clip)
def _clip(
    a: Any,
    a_min: Any = None,
    a_max: Any = None,
    out: Any = None,
    *,
    min: Any = None,
    max: Any = None,
    dtype: Any = None,
) -> Any:
    named = [("x", a), ("min", a_min), ("min", min), ("max", a_max), ("max", max)]
    given = {name: value for name, value in named if value is not None}
    if isinstance(a, Symbolic) and kind_of(a.dtype) == "i":
        # NumPy leaves out a bound that the dtype cannot reach.
        limits = np.iinfo(a.dtype)
        for name, is_beyond, limit in (
            ("min", operator.lt, limits.min),
            ("max", operator.gt, limits.max),
        ):
            if type(given.get(name)) is int and is_beyond(given[name], limit):
                del given[name]
    if dtype is not None:
        given = {name: in_dtype(value, dtype) for name, value in given.items()}
    result = step("clip", dict(zip(given, operands(*given.values())[0], strict=True)))
    result = weak_if_all_are(result, given.values())
    return result if out is None else RULES["overwrite"](out, result, "np.clip", broadcasts=True)


def _joined(real: Any, imag: Any) -> Any:
    return real + imag * 1j


@rule_for(np.real)
def _real(val: Any) -> Traced:
    if (x := lift(val)).dtype.kind != "c":
        return x
    view = View(x, lambda z: elementwise("real", z), lambda z, new: _joined(new, _imag(z)))
    return view.read(x).viewing(view)


@rule_for(np.imag)
def _imag(val: Any) -> Traced:
    x = lift(val)
    view = View(x, lambda z: elementwise("imag", z), lambda z, new: _joined(_real(z), new))
    return view.read(x).viewing(view) if x.dtype.kind == "c" else view.read(x)


@rule_for(np.angle)
def _angle(z: Any, deg: bool = False) -> Any:
    z = lift(z)
    angle = np.arctan2(np.imag(z) if z.dtype.kind == "c" else 0, np.real(z))
    return np.rad2deg(angle) if deg else angle


@rule_for(np.round, np.around)
def _round(a: Any, decimals: int = 0) -> Any:
    a, decimals = lift(a), operator.index(decimals)
    if kind_of(a.dtype) == "i" and decimals >= 0:
        return a.copy()
    if not decimals:
        return np.rint(a)
    scale = 10.0 ** abs(decimals) if abs(decimals) <= 308 else math.inf
    found = np.rint(a * scale) / scale if decimals > 0 else np.rint(a / scale) * scale
    return in_dtype(found, a.dtype)


@rule_for(np.nan_to_num)
def _nan_to_num(
    x: Any, copy: bool = True, nan: Any = 0.0, posinf: Any = None, neginf: Any = None
) -> Any:
    def cleaned(part: Any) -> Any:
        largest = float(float_limits(part.dtype).max)
        low, high = -largest if neginf is None else neginf, largest if posinf is None else posinf
        ends = np.where(part == math.inf, high, np.where(part == -math.inf, low, part))
        return in_dtype(np.where(np.isnan(part), nan, ends), part.dtype)[()]

    x = lift(x)
    if not has_gradient(x.dtype):
        return x.copy() if copy else x
    found = _joined(cleaned(_real(x)), cleaned(_imag(x))) if x.dtype.kind == "c" else cleaned(x)
    return found if copy or not x.ndim else RULES["overwrite"](x, found, "np.nan_to_num")


@rule_for(np.isclose)
def _isclose(a: Any, b: Any, rtol: Any = 1e-5, atol: Any = 1e-8, equal_nan: bool = False) -> Any:
    (a, b), dtype = operands(a, b)
    a, b = in_dtype(a, promote(dtype, 1.0)), in_dtype(b, promote(dtype, 1.0))
    is_close = (np.abs(a - b) <= np.abs(b) * rtol + atol) & np.isfinite(b) | (a == b)
    return is_close | np.isnan(a) & np.isnan(b) if equal_nan else is_close


@rule_for(np.allclose)
def _allclose(a: Any, b: Any, rtol: Any = 1e-5, atol: Any = 1e-8, equal_nan: bool = False) -> Any:
    return np.sum(~_isclose(a, b, rtol, atol, equal_nan)) == 0


@rule_for(np.sinc)
def _sinc(x: Any) -> Traced:
    return elementwise("sinc", x)


@rule_for(np.polyval)
def _polyval(p: Any, x: Any) -> Any:
    is_mixed = isinstance(p, list | tuple) and any(isinstance(each, Symbolic) for each in p)
    coefficients = p if is_mixed or isinstance(p, Symbolic) else np.asarray(p)
    result: Any = step("imag", {"x": _real(x := lift(x))})
    for coefficient in coefficients:
        result = result * x + coefficient
    return result


@rule_for(np.select)
def _select(condlist: Any, choicelist: Any, default: Any = 0) -> Any:
    masks, choices = list(map(lift, condlist)), list(choicelist)
    if not masks or len(masks) != len(choices):
        raise ValueError("np.select needs one or more conditions, and a choice for each")
    if any(each.dtype != MASK for each in masks):
        raise TypeError("np.select's conditions must be boolean")
    (*choices, result), dtype = operands(*choices, default)
    for mask, choice in zip(masks[::-1], choices[::-1], strict=True):
        result = _where(mask, choice, in_dtype(result, dtype))
    return result


@rule_for(np.choose)
def _choose(a: Any, choices: Any, out: Any = None, mode: str = "raise") -> Any:
    if mode not in ("raise", "wrap", "clip"):
        raise ValueError(f"np.choose's mode must be 'raise', 'wrap' or 'clip', not {mode!r}")
    if has_gradient((a := lift(a)).dtype):
        raise TypeError(f"np.choose needs integers to choose by, not {a.dtype}")
    (given, dtype), a = operands(*choices), in_dtype(a, "i8")
    shape, count = np.broadcast_shapes(a.shape, *map(np.shape, given)), len(given)
    stacked = np.stack([np.broadcast_to(in_dtype(each, dtype), shape) for each in given])
    # A negative choice is an error here, so it is moved out of range.
    places = {"raise": np.where(a < 0, count, a), "wrap": a % count, "clip": a.clip(0, count - 1)}
    result = np.take_along_axis(stacked, np.broadcast_to(places[mode], (1, *shape)), 0)[0]
    return result if out is None else RULES["overwrite"](out, result, "np.choose")


@rule_for(np.unwrap)
def _unwrap(p: Any, discont: Any = None, axis: int = -1, *, period: Any = 2 * math.pi) -> Any:
    if not has_gradient(operands(p, period)[1]):
        raise TraceError("np.unwrap of integers cannot be traced; use astype(float) first")
    (p, period), dtype = floating(p, period)
    p = np.moveaxis(in_dtype(p, tangent_dtype(dtype)), axis, -1)
    jumps = np.diff(p, prepend=p[..., :1])
    turns = np.sign(jumps) * np.ceil(np.abs(jumps) / period - 0.5)
    turns = turns if discont is None else np.where(np.abs(jumps) < discont, 0, turns)
    return in_dtype(np.moveaxis(p - np.cumsum(turns, -1) * period, -1, axis), dtype)


def _is_infinity(title: str, x: Any, infinity: float) -> Traced:
    if (x := lift(x)).dtype.kind == "c":
        raise TypeError(f"{title} is ambiguous for complex numbers")
    return elementwise("equal", x, infinity)


RULES[np.isposinf] = lambda x: _is_infinity("np.isposinf", x, math.inf)
RULES[np.isneginf] = lambda x: _is_infinity("np.isneginf", x, -math.inf)
RULES[np.isreal] = lambda x: _imag(x) == 0
RULES[np.iscomplex] = lambda x: _imag(x) != 0
RULES[np.fix] = lambda x: elementwise("trunc", x)


@rule_for(np.array_equal)
def _array_equal(a1: Any, a2: Any, equal_nan: bool = False) -> Any:
    if (a1 := lift(a1)).shape != (a2 := lift(a2)).shape:
        return False
    return np.all((a1 == a2) | (np.isnan(a1) & np.isnan(a2)) if equal_nan else a1 == a2)
