"""Random numbers, each a function of a key and of its own place in the stream.

The bits are those of Philox4x32-10, from Salmon, Moraes, Dror and Shaw's "Parallel random numbers:
as easy as 1, 2, 3". The key's two halves and the place are whole numbers that are held as float64,
so that the primitives fuse with the arithmetic that uses them.
"""

from collections.abc import Callable
from typing import Any

import numpy as np

from gradserve_core.primitives.elementwise_rules import Elementwise, elementwise
from gradserve_core.primitives.rules import flat

WORD = 2**32 - 1


def philox(counter: list[Any], key: list[Any]) -> list[Any]:
    """Four random words for a counter of four and a key of two. Each word is held in a uint64."""
    (low, high), shape = key, np.broadcast_shapes(*map(np.shape, (*counter, *key)))
    # Everything is done in place, since making new arrays would take most of the time.
    a, b, c, d, top = (np.full(shape, each, np.uint64) for each in (*counter, 0))
    for _ in range(10):
        for word, factor, other, half in (a, 0xD2511F53, d, high), (c, 0xCD9E8D57, b, low):
            word *= factor
            other ^= np.right_shift(word, 32, out=top)
            other ^= half
            word &= WORD
        a, b, c, d = b, c, d, a
        low, high = (low + 0x9E3779B9) & WORD, (high + 0xBB67AE85) & WORD
    return [a, b, c, d]


def _whole(x: Any) -> Any:
    """As a uint64. An axis along which x is only repeated is cut to one element."""
    x = x[tuple(slice(None if stride else 1) for stride in x.strides)]
    return np.fmin(np.fmax(x, 0), 2.0**53).astype(np.uint64)


def _words(low: Any, high: Any, place: Any, stream: int) -> list[Any]:
    """Each distribution has its own stream, so that one seed gives independent draws of both."""
    shape = np.broadcast_shapes(low.shape, high.shape, place.shape)
    low, high, place = map(_whole, (low, high, place))
    counter = [place & WORD, place >> 32, stream, np.broadcast_to(0, shape)]
    return philox(counter, [low & WORD, high & WORD])


def _fraction(low: Any, high: Any) -> Any:
    return (high << 21 | low >> 11).astype("i8") * 2.0**-53


def uniform(low: Any, high: Any, place: Any) -> Any:
    return _fraction(*_words(low, high, place, 0)[:2])


def normal(low: Any, high: Any, place: Any) -> Any:
    """By the Box-Muller transform. Half a turn gives the sine all of its values."""
    words = _words(low, high, place, 1)
    radius = np.sqrt(-2 * np.log(1 - _fraction(*words[:2])))
    return radius * np.sin(np.pi * (_fraction(*words[2:]) - 0.5))


def _random(function: Callable[..., Any]) -> Elementwise:
    return elementwise(
        name := f"random_{function.__name__}",
        lambda *arrays: function(*arrays).astype(arrays[0].dtype),
        f"{name}(x, y, z)",
        *[flat] * 3,
        work=40,
        is_step=False,
        domain=(0, 1000),
    )


random_uniform, random_normal = _random(uniform), _random(normal)
