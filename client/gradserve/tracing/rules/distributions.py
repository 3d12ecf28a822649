"""Makes the rules for a distribution of scipy.stats. Like SciPy, they compute in float64.

Its formulas are for a `loc` of 0 and a `scale` of 1, and need to hold only inside its support.
A selection puts the right constant outside it, so the gradient there is exactly 0.
"""

import math
from collections.abc import Callable, Mapping
from functools import partial
from inspect import Parameter, Signature
from typing import Any, NamedTuple

import numpy as np

from gradserve.tracing.rules.elementwise import in_dtype
from gradserve.tracing.steps import lift
from gradserve.tracing.values import RULES

Formula = Callable[..., Any]
# Each method's value below the support, and above it.
_ENDS = {"cdf": (0, 1), "sf": (1, 0), "logcdf": (-math.inf, 0), "logsf": (0, -math.inf)}


class Distribution(NamedTuple):
    """`support` and `is_valid` take the shape parameters. The methods take a point first."""

    shapes: tuple[str, ...]
    support: Callable[..., tuple[Any, Any]]
    is_valid: Formula
    is_discrete: bool
    methods: Mapping[str, Formula]


def define(
    name: str,
    shapes: str,
    support: tuple[float, float] | Callable[..., tuple[Any, Any]],
    is_valid: Formula | None = None,
    **methods: Formula,
) -> None:
    """Unless `is_valid` says otherwise, each shape parameter must be positive."""
    ends = support if callable(support) else lambda *shapes: support
    is_discrete = "logpmf" in methods
    found = Distribution(
        tuple(shapes.split()), ends, is_valid or _are_positive, is_discrete, methods
    )
    for method in (*methods, "pmf" if is_discrete else "pdf"):
        title = f"scipy.stats.{name}.{method}"
        RULES[title] = partial(_rule, title, found, _signature(found, method), method)


def in_float64(title: str, value: Any) -> Any:
    if (value := lift(value)).dtype.kind == "c":
        raise TypeError(f"{title} is not defined for complex numbers")
    return in_dtype(value, "f8")


def _are_positive(first: Any = 1, second: Any = 1) -> Any:
    return (first > 0) & (second > 0)


def _signature(distribution: Distribution, method: str) -> Signature:
    point = "q" if method in ("ppf", "isf") else "k" if distribution.is_discrete else "x"
    defaults: dict[str, Any] = dict.fromkeys((point, *distribution.shapes), Parameter.empty)
    defaults |= {"loc": 0} if distribution.is_discrete else {"loc": 0, "scale": 1}
    kind = Parameter.POSITIONAL_OR_KEYWORD
    return Signature([Parameter(name, kind, default=each) for name, each in defaults.items()])


def _rule(
    title: str,
    distribution: Distribution,
    signature: Signature,
    method: str,
    /,
    *arguments: Any,
    **keywords: Any,
) -> Any:
    try:
        bound = signature.bind(*arguments, **keywords)
    except TypeError as error:
        raise TypeError(f"{title}{signature}: {error}") from None
    given = {name: in_float64(title, each) for name, each in bound.arguments.items()}
    loc, scale = given.pop("loc", None), given.pop("scale", None)
    point, *shapes = given.values()
    is_valid = distribution.is_valid(*shapes)
    is_valid = is_valid if scale is None else _both(is_valid, scale > 0)
    if method in ("ppf", "isf"):
        found = distribution.methods[method](point, *shapes)
        found = found if scale is None else found * scale
        found, is_known = found if loc is None else found + loc, (point >= 0) & (point <= 1)
    else:
        point = point if loc is None else point - loc
        point = point if scale is None else point / scale
        is_known = ~np.isnan(point)
        if method in _ENDS:
            found = _probability(distribution, method, point, shapes)
        else:
            found = _log_density(distribution, point, shapes, scale)
    if method in ("pdf", "pmf"):
        found = np.where(found == -math.inf, 0, np.exp(found))
    return np.where(_both(is_valid, is_known), found, math.nan)[()]


def _both(first: Any, second: Any) -> Any:
    return second if first is True else first & second


def _probability(distribution: Distribution, method: str, z: Any, shapes: list[Any]) -> Any:
    (low, high), (below, above) = distribution.support(*shapes), _ENDS[method]
    inside = distribution.methods[method](z, *shapes)
    return np.where(z <= low, below, np.where(z >= high, above, inside))


def _log_density(distribution: Distribution, z: Any, shapes: list[Any], scale: Any) -> Any:
    inside = distribution.methods["logpmf" if distribution.is_discrete else "logpdf"](z, *shapes)
    is_inside, (low, high) = np.isfinite(z), distribution.support(*shapes)
    is_inside = is_inside if low == -math.inf else is_inside & (z >= low)
    is_inside = (
        is_inside if isinstance(high, float) and high == math.inf else is_inside & (z <= high)
    )
    is_inside = is_inside & (np.floor(z) == z) if distribution.is_discrete else is_inside
    return np.where(is_inside, inside if scale is None else inside - np.log(scale), -math.inf)
