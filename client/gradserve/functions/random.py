"""Random numbers that depend only on a seed. In a trace they are made on the server."""

import math
import operator
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from gradserve.tracing.steps import lift, step
from gradserve.tracing.trace import Trace
from gradserve.tracing.trees import flatten
from gradserve.tracing.values import Symbolic
from gradserve_core.dtypes import FLOATS, DType, Shape
from gradserve_core.primitives import elementwise_random as streams
from gradserve_core.steps.random import uniform_grid

MOST_SEED_PARTS = 16
# Outside a trace, numbers are made this many at a time, so that the work stays in the cache.
_CHUNK = 1 << 14


def uniform(seed: Any, shape: int | Sequence[int] = (), dtype: Any = np.float64) -> Any:
    """Uniform numbers from 0 up to but excluding 1. They have the same bits on every device.

    The seed is an integer, or a few of them, such as `(experiment, step)`. It may be traced.
    """
    return _draw(streams.uniform, seed, shape, dtype)


def normal(seed: Any, shape: int | Sequence[int] = (), dtype: Any = np.float64) -> Any:
    """Standard normal numbers. They agree on every device to rounding. See `uniform` for seeds."""
    return _draw(streams.normal, seed, shape, dtype)


def _draw(stream: Callable[..., Any], seed: Any, shape: Any, dtype: Any) -> Any:
    shape = tuple(map(operator.index, shape if np.iterable(shape) else [shape]))
    if min(shape, default=0) < 0:
        raise ValueError(f"the shape {shape} has a negative length")
    if (dtype := np.dtype(dtype)) not in FLOATS:
        raise TypeError(f"random numbers are real floats, not {dtype}")
    key, *others = _parts(seed)
    for part in others:
        # Each part is added to a hash of those before it.
        scrambled = _made(streams.uniform, key, (), FLOATS[-1]) * 2.0**63
        key = np.add(scrambled.astype(np.int64), part)
    return _made(stream, key, shape, dtype)


def _parts(seed: Any) -> list[Any]:
    """The seed's integers, as int64s with the same 64 bits."""
    parts: list[Any] = []
    for leaf in flatten(seed)[0]:
        if type(leaf) is int and not -(2**63) <= leaf < 2**64:
            raise ValueError(f"a seed has 64 bits at most, and {leaf} has more")
        array = leaf if isinstance(leaf, Symbolic) else np.asarray(leaf)
        if array.dtype.kind not in "iu":
            raise TypeError(f"a seed must be an integer, not {array.dtype}")
        parts += list(array.astype(np.int64).reshape(-1)[: MOST_SEED_PARTS + 1])
    if not 0 < len(parts) <= MOST_SEED_PARTS:
        raise ValueError(f"a seed is 1 to {MOST_SEED_PARTS} integers; use vmap for many seeds")
    return parts


def _made(stream: Callable[..., Any], key: Any, shape: Shape, dtype: DType) -> Any:
    if Trace.active():
        # The seed goes as a tensor, so that another seed needs no new plan.
        op = f"random_{stream.__name__}"
        return step(op, {"seed": lift(key)}, shape=shape, dtype=dtype.name)
    high, low = (np.array([half], float) for half in divmod(int(key) % 2**64, 2**32))
    result, grid = np.empty(math.prod(shape), dtype), uniform_grid(dtype)
    for first in range(0, result.size, _CHUNK):
        drawn = stream(low, high, np.arange(first, min(first + _CHUNK, result.size), dtype=float))
        drawn = np.floor(drawn * grid) / grid if stream is streams.uniform else drawn
        # A server rounds to 16 bits by way of float32.
        result[first : first + _CHUNK] = drawn.astype("f4") if dtype.itemsize == 2 else drawn
    return result.reshape(shape)[()]
