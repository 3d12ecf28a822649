"""Runs Numba kernels and NumPy work on several threads.

Numba's own `parallel=True` either aborts when two threads call it or breaks after a fork, depending
on the layer it finds. Kernels that release the GIL, on a plain pool, have neither fault.
"""

import os
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor, wait
from functools import cache
from hashlib import sha256
from pathlib import Path
from typing import Any, TypeVar, cast

import numba
import numpy as np
from numba.extending import overload

Function = TypeVar("Function", bound=Callable[..., Any])

THREADS: int = numba.config.NUMBA_NUM_THREADS
# Waking a thread costs about as much as this many elements.
ELEMENTS_PER_THREAD = 1 << 16
_SHARED_SOURCE = sha256(Path(__file__).with_name("numeric.py").read_bytes()).hexdigest()[:8]


def kernel(function: Function) -> Function:
    """Compiles on first use, and keeps the result on disk."""
    # Numba notices a change only in a kernel's own file. The name is part of its cache key.
    function.__qualname__ += f"_{_SHARED_SOURCE}"
    return cast(Function, numba.njit(nogil=True, cache=True, error_model="numpy")(function))


def implements(function: Callable[..., Any]) -> Callable[[Function], Function]:
    """Marks a chooser that, given argument types, returns what `function` is inside a kernel."""
    # Not strict, or Numba objects that what is returned lacks the chooser's annotations.
    return cast(Callable[[Function], Function], overload(function, strict=False))


def in_parallel(work: Callable[..., None], items: int, elements: int, *arguments: object) -> None:
    """Calls `work(first, last, *arguments)` on ranges that together cover `range(items)`."""
    parts = max(1, min(THREADS, items, elements // ELEMENTS_PER_THREAD))
    others = [
        _pool(os.getpid()).submit(
            work, items * part // parts, items * (part + 1) // parts, *arguments
        )
        for part in range(1, parts)
    ]
    try:
        work(0, items // parts, *arguments)
    finally:
        wait(others)
    for other in others:
        other.result()


def parallel_map(function: Callable[[Any], Any], items: Sequence[Any], elements: int) -> list[Any]:
    """For NumPy work, in which overflow and NaN are results, not warnings."""
    results: list[Any] = [None] * len(items)

    def work(first: int, last: int) -> None:
        with np.errstate(all="ignore"):
            results[first:last] = map(function, items[first:last])

    in_parallel(work, len(items), elements)
    return results


@cache
def _pool(process: int) -> ThreadPoolExecutor:
    """One for each process: a forked child has none of its parent's threads."""
    return ThreadPoolExecutor(THREADS, f"gradserve-cpu-{process}")
