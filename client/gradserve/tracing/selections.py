"""Stands in for `x[mask]` with a traced mask, so that `x[mask] += 1` and the like can be traced.

Its length depends on the data, so it keeps all of x, and only a write under that mask can use it.
"""

import re
from collections.abc import Sequence
from typing import Any, NamedTuple, NoReturn

import numpy as np

from gradserve.tracing.advanced_index import axes_used, check_mask, is_advanced, is_mask
from gradserve.tracing.trace import Trace
from gradserve.tracing.values import RULES, Traced, apply
from gradserve_core.dtypes import Shape
from gradserve_core.errors import TraceError

# Two masks are known to be equal if the same steps make them, looking back this many steps.
COMPARED_DEPTH = 5
# These are not ufuncs, but they too work on each element alone.
_ELEMENTWISE: set[object] = {np.where, np.clip, np.round, np.around, np.nan_to_num, np.sinc}
_ELEMENTWISE |= {np.isclose, np.real, np.imag, np.angle, np.polyval, "astype", "copy"}
_ELEMENTWISE_IN_SCIPY = re.compile(
    r"scipy\.special\.(polygamma|softplus|factorial|comb)"
    r"|scipy\.stats\.(?!multivariate_|dirichlet)\w+\.\w+"
)


def refuse_reading(*arguments: object) -> NoReturn:
    raise TraceError(
        "x[mask] with a traced mask has a shape that depends on the data, so it can only be "
        "updated elementwise, as in x[mask] = 0 or x[mask] *= 2; otherwise keep the shape with "
        "np.where(mask, x, 0), and for a mean divide its sum by mask.sum()"
    )


class Masking(NamedTuple):
    """The mask is laid over `x[part]`, which has `after` axes behind those of the mask."""

    part: tuple[Any, ...]
    mask: Traced
    after: int

    def matches(self, other: "Masking") -> bool:
        return self.after == other.after and _are_equal(
            self.mask.recorder, self.mask.name, other.mask.name, COMPARED_DEPTH
        )

    def spread(self, value: Any) -> Any:
        """What the value is for each element of that part, selected or not."""
        if isinstance(value, Selection):
            return value.everywhere if self.matches(value.masking) else refuse_reading()
        shape = np.shape(value)
        kept = shape[max(0, len(shape) - self.after) :]
        if np.prod(shape) != np.prod(kept):
            refuse_reading()
        return value if kept == shape else np.reshape(value, kept)


def masking_of(entries: Sequence[Any], shape: Shape) -> Masking | None:
    """It is None if no entry is a traced mask."""
    places = [n for n, each in enumerate(entries) if isinstance(each, Traced) and is_mask(each)]
    if not places:
        return None
    before, mask, after = entries[: places[0]], entries[places[0]], entries[places[0] + 1 :]
    if any(map(is_advanced, [*before, *after])):
        raise TraceError("a traced mask must be the only array in its index; use np.where")
    check_mask(mask, shape, sum(map(axes_used, before)))
    index = tuple(each for each in [*before, *[slice(None)] * mask.ndim, *after] if each is not ...)
    # The copy keeps its elements if the mask is written to later.
    return Masking(index, mask.copy(), sum(x is None or isinstance(x, slice) for x in after))


class Selection(Traced):
    """It is a kind of Traced so that NumPy asks it first when both are operands of a ufunc."""

    everywhere: Traced
    masking: Masking

    def __init__(self, everywhere: Traced, masking: Masking) -> None:
        own = {"everywhere": everywhere, "masking": masking}
        vars(self).update(own, recorder=everywhere.recorder, dtype=everywhere.dtype)

    shape: Any = property(refuse_reading)
    name: Any = property(refuse_reading)

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *inputs: Any, **options: Any) -> Any:
        (out, *_) = options.pop("out", [None])
        if method != "__call__" or ufunc.signature or ufunc.nout > 1 or options:
            refuse_reading()
        result = ufunc(*map(self.masking.spread, inputs))
        if out is None:
            return Selection(result, self.masking)
        if not isinstance(out, Selection):
            refuse_reading()
        self.masking.spread(out)[...] = result.astype(out.dtype, casting="same_kind")
        return out

    def __repr__(self) -> str:
        return "x[mask], with a traced mask"


def _selected(key: object, title: str, arguments: Any, options: dict[str, Any]) -> Any:
    """The result of an elementwise function of `x[mask]`. It is None for any other call."""
    found = [each for each in (*arguments, *options.values()) if type(each) is Selection]
    if not found or not (key in _ELEMENTWISE or _ELEMENTWISE_IN_SCIPY.fullmatch(title)):
        return None
    spread = (masking := found[0].masking).spread
    # A polynomial's coefficients are the same for every element.
    whole = int(key is np.polyval)
    if whole and (options or type(arguments[0]) is Selection):
        refuse_reading()
    given = [*arguments[:whole], *map(spread, arguments[whole:])]
    named = {name: spread(each) for name, each in options.items()}
    return Selection(apply(key, title, given, named), masking)


RULES["selected"] = _selected


def _are_equal(trace: Trace, one: Any, other: Any, depth: int) -> bool:
    """Whether two names have the same elements, as those of `x > 0` written twice do."""
    if one == other:
        return True
    first, second = (trace.scope_of(name).steps.get(name) for name in (one, other))
    if not (first and second and depth) or first[0].keys() != second[0].keys():
        return False
    (step, reads), (other_step, other_reads) = first, second
    return all(
        _are_equal(trace, value, other_step[key], depth - 1)
        if value in reads and other_step[key] in other_reads
        else value == other_step[key]
        for key, value in step.items()
        if key != "name"
    )
