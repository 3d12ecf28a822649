"""The steps of a request, each a function that checks its arguments and calls primitives.

A step is one NumPy call, with NumPy's rules for shapes and dtypes. Its parameters of type `Value`
are its operands, and the others are its options. The server runs these functions to read a request,
and the tracer runs them to learn each result's shape and dtype.
"""

from collections.abc import Callable
from typing import Any

from gradserve_core.steps import elementwise, lanes, linalg, reductions, shapes

STEPS: dict[str, Callable[..., Any]] = {
    **elementwise.STEPS,
    **reductions.STEPS,
    **lanes.STEPS,
    **shapes.STEPS,
    "matmul": linalg.matmul,
}
