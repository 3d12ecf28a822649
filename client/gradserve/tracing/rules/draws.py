"""NumPy's random draws with a traced location or scale.

Each draws the standard numbers that NumPy would, from the same stream, and then moves them.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from gradserve.tracing import refusals
from gradserve.tracing.rules.creation import filled
from gradserve.tracing.steps import lift
from gradserve.tracing.values import RULES, holds_symbolic
from gradserve_core.errors import TraceError


def _shape(size: Any, *parameters: Any) -> Any:
    return np.broadcast_shapes(*map(np.shape, parameters)) if size is None else size


def _moved(draws: Any, loc: Any, scale: Any) -> Any:
    result = loc + scale * lift(draws)
    # This refuses parameters that do not broadcast to the size.
    return result if result.shape == draws.shape else filled(draws.shape, result, result.dtype)


def _located(draw: Any, loc: Any = 0.0, scale: Any = 1.0, size: Any = None) -> Any:
    return _moved(draw(size=_shape(size, loc, scale)), loc, scale)


def _uniform(draw: Any, low: Any = 0.0, high: Any = 1.0, size: Any = None) -> Any:
    return _located(draw, low, np.subtract(high, low), size)


def _lognormal(draw: Any, mean: Any = 0.0, sigma: Any = 1.0, size: Any = None) -> Any:
    return np.exp(_located(draw, mean, sigma, size))


def _exponential(draw: Any, scale: Any = 1.0, size: Any = None) -> Any:
    return _located(draw, 0.0, scale, size)


def _gamma(draw: Any, shape: Any, scale: Any = 1.0, size: Any = None) -> Any:
    if holds_symbolic(shape):
        raise TraceError(refusals.no_rule("np.random.gamma with a traced shape"))
    return _moved(draw(shape, size=_shape(size, shape, scale)), 0.0, scale)


# By a method's name: its rule, and the method that draws the standard numbers for that.
_DRAWS: dict[str, tuple[Callable[..., Any], str]] = {
    **{name: (_located, name) for name in ("normal", "laplace", "logistic", "gumbel")},
    "uniform": (_uniform, "uniform"),
    "lognormal": (_lognormal, "normal"),
    "exponential": (_exponential, "exponential"),
    "gamma": (_gamma, "gamma"),
}


def _drawn(name: str, source: Any, /, *arguments: Any, **options: Any) -> Any:
    rule, standard = _DRAWS[name]
    return rule(getattr(source, standard), *arguments, **options)


for _name in _DRAWS:
    RULES[getattr(np.random, _name)] = partial(_drawn, _name, np.random)
    RULES[f"np.random.Generator.{_name}"] = partial(_drawn, _name)
