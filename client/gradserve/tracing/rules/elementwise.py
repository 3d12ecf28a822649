"""NumPy's elementwise functions, as steps."""

from functools import partial
from typing import Any

import numpy as np

from gradserve.tracing.rules.copies import astype
from gradserve.tracing.steps import (
    elementwise,
    lift,
    operands,
    rule_for,
    step,
    weak_if_all_are,
)
from gradserve.tracing.values import RULES, Symbolic, Traced
from gradserve_core.dtypes import MASK
from gradserve_core.errors import TraceError
from gradserve_core.primitives.elementwise_rules import ELEMENTWISE


def _ufunc(op: str, ufunc: np.ufunc) -> Any:
    # Its own function, so that an option such as `where=` is refused.
    return lambda *values: elementwise(op, *_as_numpy_casts(ufunc, values))


def _as_numpy_casts(ufunc: np.ufunc, values: tuple[Any, ...]) -> tuple[Any, ...]:
    """For masks and int8, NumPy picks the narrowest loop that fits, as float16 for exp."""
    for each in values:
        if isinstance(each, Symbolic) and each.dtype.itemsize > 1:
            return values
    found, dtype = operands(*values)
    if dtype.itemsize > 1 or ufunc in (np.subtract, np.negative):
        return tuple(found)
    wanted = ufunc.resolve_dtypes((*[dtype] * ufunc.nin, None))[0]
    return tuple(astype(x, wanted, copy=False) if isinstance(x, Traced) else x for x in found)


# Each elementwise primitive that is a step stands for the ufunc that its record names.
_UFUNCS = {name: each.function for name, each in ELEMENTWISE.items() if each.is_step}
_UFUNCS |= {"power": np.power, "greater": np.greater, "greater_equal": np.greater_equal}
RULES.update({each: _ufunc(op, each) for op, each in _UFUNCS.items() if isinstance(each, np.ufunc)})
RULES[np.square] = lambda x: elementwise("power", *_as_numpy_casts(np.square, (x,)), 2)


def _logical(op: str, is_bitwise: bool, *values: Any) -> Traced:
    given = [lift(value) for value in values]
    if is_bitwise and any(each.dtype != MASK for each in given):
        raise TraceError("&, | and ~ can be traced only on the results of comparisons")
    masks: list[Any] = [each if each.dtype == MASK else astype(each, MASK) for each in given]
    return elementwise(op, *(*masks, False)[:2])


for _name, _op in [("and", "multiply"), ("or", "add"), ("not", "equal"), ("xor", "not_equal")]:
    RULES[getattr(np, f"logical_{_name}")] = partial(_logical, _op, False)
    RULES[getattr(np, f"bitwise_{_name}")] = partial(_logical, _op, True)


@rule_for(np.where)
def _where(condition: Any, x: Any, y: Any) -> Traced:
    (chosen, other), _ = operands(x, y)
    result = step("where", {"condition": lift(condition), "x": chosen, "y": other})
    return weak_if_all_are(result, (x, y)).as_array()


@rule_for(np.clip)
def _clip(a: Any, a_min: Any = None, a_max: Any = None, *, min: Any = None, max: Any = None) -> Any:
    named = [("x", a), ("min", a_min), ("min", min), ("max", a_max), ("max", max)]
    given = {name: value for name, value in named if value is not None}
    result = step("clip", dict(zip(given, operands(*given.values())[0], strict=True)))
    return weak_if_all_are(result, given.values())
