"""NumPy's elementwise ufuncs, as steps."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from gradserve.tracing.rules.copies import astype
from gradserve.tracing.steps import NUMBERS, elementwise, is_weak, lift, operands, step
from gradserve.tracing.values import RULES, Symbolic, Traced
from gradserve_core.dtypes import BFLOAT16, MASK, DType, has_gradient, promote, tangent_dtype
from gradserve_core.errors import TraceError
from gradserve_core.steps import STEPS

_DEFAULTS = {"where": True, "order": "K", "subok": True, "signature": None}


def in_dtype(value: Any, dtype: Any) -> Any:
    """It is `Any`, so that NumPy's functions and operators can be applied to it."""
    return astype(value, dtype, copy=False)


def floating(*values: Any) -> tuple[list[Any], DType]:
    """For a formula of several steps: its operands as floats of 32 bits or more, and the dtype to
    round its result to. Python's numbers stay as they are, unless there is nothing else."""
    given, dtype = operands(*values)
    wide = tangent_dtype(dtype := promote(dtype, 1.0))
    keeps_numbers = any(isinstance(each, Traced) for each in given)
    return [x if keeps_numbers and type(x) in NUMBERS else in_dtype(x, wide) for x in given], dtype


def _type_for_numpy(value: Any) -> Any:
    if is_weak(value) or type(value) in (int, float, complex):
        return float if is_weak(value) else type(value)
    dtype = value.dtype if isinstance(value, Symbolic) else lift(value).dtype
    return np.dtype("f2") if dtype == BFLOAT16 else dtype


def _as_numpy_casts(ufunc: np.ufunc, values: tuple[Any, ...]) -> Any:
    """For masks and small integers NumPy picks the narrowest loop that fits, as float16 for exp."""
    for each in values:
        if isinstance(each, Symbolic) and (each.dtype.itemsize > 2 or has_gradient(each.dtype)):
            return values
    types = list(map(_type_for_numpy, values))
    if any(isinstance(each, np.dtype) and has_gradient(each) for each in types):
        return values
    try:
        wanted = ufunc.resolve_dtypes((*types, *[None] * ufunc.nout))
    except TypeError:
        # The step refuses these too, and says what to do.
        return values
    return [
        each if type(each) in (int, float, complex) else in_dtype(each, dtype)
        for each, dtype in zip(values, wanted, strict=False)
    ]


def _cast_for_options(
    ufunc: np.ufunc, values: Any, dtype: Any = None, casting: Any = "same_kind", **others: Any
) -> Any:
    title = f"np.{ufunc.__name__}"
    for name, value in others.items():
        if name not in _DEFAULTS or value is not _DEFAULTS[name]:
            advice = f"write np.where(mask, {title}(...), out)" if name == "where" else "omit it"
            raise TraceError(f"{title} cannot be traced with {name}=; {advice}")
    result = dtype if dtype is None or dtype != BFLOAT16 else np.dtype("f2")
    types = (*map(_type_for_numpy, values), *[None] * ufunc.nout)
    signature: Any = (*[None] * ufunc.nin, *[result] * ufunc.nout)
    wanted = ufunc.resolve_dtypes(types, signature=signature, casting=casting)
    if dtype is None:
        return values
    return [
        in_dtype(x, dtype if to == result else to)
        for x, to in zip(values, wanted[: ufunc.nin], strict=True)
    ]


def ufunc_rule(ufunc: np.ufunc, compute: Callable[..., Any], casts: bool = True) -> None:
    """Traces the ufunc, with its options, and its method `outer`."""

    def rule(*values: Any, **options: Any) -> Any:
        values = _cast_for_options(ufunc, values, **options) if options else values
        return compute(*(_as_numpy_casts(ufunc, values) if casts else values))

    def outer(a: Any, b: Any, **options: Any) -> Any:
        a, b = lift(a), lift(b)
        return rule(a.reshape(a.shape + (1,) * b.ndim), b, **options)

    RULES[ufunc] = rule
    if ufunc.nin == 2:
        RULES[ufunc, "outer"] = outer


def _logical(op: str, *values: Any) -> Traced:
    return elementwise(op, *(*[in_dtype(each, MASK) for each in values], False)[:2])


def _reals(title: str, *values: Any) -> tuple[list[Any], DType]:
    given, dtype = floating(*values)
    if dtype.kind == "c":
        raise TraceError(f"{title} is not defined for complex numbers; take abs first")
    return given, dtype


def _of_reals(name: str, formula: Callable[..., Any]) -> Callable[..., Any]:
    def compute(*values: Any) -> Any:
        given, dtype = _reals(f"np.{name}", *values)
        return in_dtype(formula(*given), dtype)

    return compute


def _reciprocal(x: Any) -> Any:
    x = lift(x)
    return 1 / x if has_gradient(x.dtype) else np.where(np.abs(x) == 1, x, 0)[()]


def _float_power(x: Any, y: Any) -> Traced:
    dtype = promote(operands(x, y)[1], np.dtype("f8"))
    return elementwise("power", in_dtype(x, dtype), y if type(y) in NUMBERS else in_dtype(y, dtype))


def _skipping_nan(op: str, x: Any, y: Any) -> Traced:
    (x, y), dtype = operands(x, y)
    x, y = in_dtype(x, dtype), in_dtype(y, dtype)
    return elementwise(op, np.where(np.isnan(x), y, x), np.where(np.isnan(y), x, y))


def _heaviside(x: Any, at_zero: Any) -> Any:
    x = in_dtype(x, operands(x, at_zero)[1])
    return np.where(x == 0, at_zero, np.maximum(np.sign(x), 0))[()]


def _spacing(x: Any) -> Any:
    """NumPy's is the step away from 0, except that float16's is the step upward."""
    x = in_dtype(x, _reals("np.spacing", x)[1])
    x = step("stop_gradient", {"x": x})
    end = math.inf if x.dtype == np.float16 else np.where(x < 0, x - math.inf, x + math.inf)
    return np.where(np.isinf(x), math.nan, np.nextafter(x, end) - x)[()]


def _modf(x: Any) -> tuple[Any, Any]:
    x = in_dtype(x, _reals("np.modf", x)[1])
    whole = np.trunc(x)
    # A zero has the sign of x. It is not made by copysign, whose slope at 0 would be 0.
    side = np.copysign(1, x)
    return np.where(np.isinf(x), 0, x * side - whole * side) * side, whole


def _frexp(x: Any) -> tuple[Traced, Traced]:
    mantissa = step("frexp", {"x": lift(x)})
    name = f"{mantissa.name}.exponent"
    return mantissa, Traced(mantissa.recorder, name, mantissa.shape, np.dtype("i4"))


def _ldexp(x: Any, y: Any) -> Traced:
    x = lift(x)
    x = x if has_gradient(x.dtype) else in_dtype(x, promote(x.dtype, np.dtype("f2")))
    return step("ldexp", {"x": x, "y": y if type(y) is int else lift(y)})


_COMPARISONS = ("equal", "not_equal", "less", "less_equal", "greater", "greater_equal")
# A step that has the name of an elementwise ufunc is that ufunc.
for _op in STEPS:
    if isinstance(_ufunc := getattr(np, _op, None), np.ufunc) and not _ufunc.signature:
        ufunc_rule(_ufunc, partial(elementwise, _op), _op not in _COMPARISONS)
for _name, _op in [("and", "multiply"), ("or", "add"), ("not", "equal"), ("xor", "not_equal")]:
    ufunc_rule(getattr(np, f"logical_{_name}"), partial(_logical, _op), casts=False)

_FORMULAS: dict[str, Callable[..., Any]] = {
    "fabs": np.abs,
    "heaviside": _heaviside,
    **dict.fromkeys(["deg2rad", "radians"], lambda x: x * (math.pi / 180)),
    **dict.fromkeys(["rad2deg", "degrees"], lambda x: x * (180 / math.pi)),
}
for _name, _formula in _FORMULAS.items():
    ufunc_rule(getattr(np, _name), _of_reals(_name, _formula))

ufunc_rule(np.square, lambda x: elementwise("power", x, 2))
ufunc_rule(np.reciprocal, _reciprocal)
ufunc_rule(np.float_power, _float_power)
ufunc_rule(np.fmax, partial(_skipping_nan, "maximum"))
ufunc_rule(np.fmin, partial(_skipping_nan, "minimum"))
ufunc_rule(np.signbit, lambda x: np.copysign(1, lift(x)) < 0)
ufunc_rule(np.spacing, _spacing)
ufunc_rule(np.modf, _modf)
ufunc_rule(
    np.divmod, lambda x, y: (elementwise("floor_divide", x, y), elementwise("remainder", x, y))
)
ufunc_rule(np.frexp, _frexp)
ufunc_rule(np.ldexp, _ldexp, casts=False)
