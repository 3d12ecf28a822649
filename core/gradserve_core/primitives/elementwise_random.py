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


def philox(counter: tuple[Any, ...], key: tuple[Any, Any]) -> tuple[Any, ...]:
    """Four random words for a counter of four and a key of two. Each word is held in an int64.

    It works on arrays, and the CPU's kernel compiles it for single numbers.
    """
    (a, b, c, d), (low, high) = counter, key
    for _ in range(10):
        first, second = a * 0xD2511F53, c * 0xCD9E8D57
        a, b = (second >> 32 ^ b ^ low) & WORD, second & WORD
        c, d = (first >> 32 ^ d ^ high) & WORD, first & WORD
        low, high = low + 0x9E3779B9, high + 0xBB67AE85
    return a, b, c, d


def fraction(low: Any, high: Any) -> Any:
    """A number from 0 up to 1, of the top 53 bits of two words."""
    return (high << 21 | low >> 11) * 2.0**-53


def fractions(stream: int, low: Any, high: Any, place: Any) -> tuple[Any, Any]:
    """Two for each place. Each distribution has its own stream, so that they are independent."""
    low, high, place = (np.fmin(np.fmax(x, 0), 2.0**53).astype("i8") for x in (low, high, place))
    a, b, c, d = philox((place & WORD, place >> 32, np.full(1, stream), 0), (low, high))
    return fraction(a, b), fraction(c, d)


def uniform(low: Any, high: Any, place: Any, draw: Callable[..., Any] = fractions) -> Any:
    return draw(0, low, high, place)[0].astype(place.dtype, copy=False)


def normal(low: Any, high: Any, place: Any, draw: Callable[..., Any] = fractions) -> Any:
    """By the Box-Muller transform. Half a turn gives the sine all of its values."""
    first, second = draw(1, low, high, place)
    drawn = np.sqrt(-2 * np.log(1 - first)) * np.sin(np.pi * (second - 0.5))
    return drawn.astype(place.dtype, copy=False)


def _random(function: Callable[..., Any]) -> Elementwise:
    name, slopes = f"random_{function.__name__}", [flat] * 3
    return elementwise(
        name, function, f"{name}(x, y, z)", *slopes, work=40, is_step=False, domain=(0, 1000)
    )


random_uniform, random_normal = _random(uniform), _random(normal)
