"""scipy.spatial's distances, in terms of other rules. Like SciPy, they compute in float64.

The distance between equal points has slope 0, as a norm has at the origin.
"""

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from gradserve.tracing.rules.distributions import in_float64
from gradserve.tracing.steps import lift, rule_for
from gradserve.tracing.values import RULES
from gradserve_core.errors import TraceError

_PLACE = "scipy.spatial.distance"


def _minkowski(u: Any, v: Any, p: float = 2) -> Any:
    if p <= 0:
        raise ValueError("p must be greater than 0")
    return np.linalg.vector_norm(u - v, axis=-1, ord=p)


def _cosine(u: Any, v: Any) -> Any:
    u, v = (each / np.linalg.vector_norm(each, axis=-1, keepdims=True) for each in (u, v))
    # This is 1 - u @ v, without its cancellation for close directions.
    return np.sum(np.square(u - v), -1) / 2


def _centred(x: Any) -> Any:
    return x - np.mean(x, -1, keepdims=True)


_METRICS: dict[str, Callable[..., Any]] = {
    "euclidean": lambda u, v: _minkowski(u, v),
    "sqeuclidean": lambda u, v: np.sum(np.square(u - v), -1),
    "cityblock": lambda u, v: _minkowski(u, v, 1),
    "chebyshev": lambda u, v: _minkowski(u, v, math.inf),
    "minkowski": _minkowski,
    "cosine": _cosine,
    "correlation": lambda u, v: _cosine(_centred(u), _centred(v)),
}


def _measured(title: str, u: Any, v: Any, metric: Any, options: dict[str, Any]) -> Any:
    if metric not in _METRICS:
        detail = f"{title} can be traced only with the metrics {', '.join(_METRICS)}"
        raise TraceError(f"{detail}; write another as a formula in a[:, None] - b")
    if others := options.keys() - ({"p"} if metric == "minkowski" else set()):
        detail = f"{title} cannot be traced with {', '.join(sorted(others))}"
        raise TraceError(f"{detail}; to weight the columns, scale them first")
    return _METRICS[metric](u, v, **options)


def _points(title: str, x: Any) -> Any:
    if (x := in_float64(title, x)).ndim != 2:
        raise ValueError(f"{title} takes a matrix with a row for each point, not shape {x.shape}")
    return x


@rule_for(f"{_PLACE}.cdist")
def _cdist(XA: Any, XB: Any, metric: Any = "euclidean", **options: Any) -> Any:  # noqa: N803
    title = f"{_PLACE}.cdist"
    u, v = _points(title, XA), _points(title, XB)
    if u.shape[1] != v.shape[1]:
        raise ValueError(f"{title}'s points have {u.shape[1]} and {v.shape[1]} columns")
    return _measured(title, u[:, None], v, metric, options)


@rule_for(f"{_PLACE}.pdist")
def _pdist(X: Any, metric: Any = "euclidean", **options: Any) -> Any:  # noqa: N803
    x = _points(title := f"{_PLACE}.pdist", X)
    first, second = np.triu_indices(len(x), 1)
    return _measured(title, x[first], x[second], metric, options)


@rule_for(f"{_PLACE}.squareform")
def _squareform(X: Any, force: str = "no", checks: bool = True) -> Any:  # noqa: N803
    """A trace has no elements to check, so a matrix's upper triangle is read as it is."""
    x: Any = lift(X)
    if x.ndim == 2 and x.shape[0] == x.shape[1] and force.lower() != "tomatrix":
        return x[np.triu_indices(len(x), 1)]
    size = math.isqrt(2 * x.size) + 1
    if x.ndim != 1 or size * (size - 1) != 2 * x.size or force.lower() == "tovector":
        raise ValueError(f"shape {x.shape} is not that of the distances between some points")
    places = np.zeros((size, size), np.int32)
    places[np.triu_indices(size, 1)] = np.arange(1, x.size + 1)
    return np.pad(x, (1, 0))[places + places.T]


RULES["scipy.spatial.distance_matrix"] = lambda x, y, p=2: _cdist(x, y, "minkowski", p=p)
