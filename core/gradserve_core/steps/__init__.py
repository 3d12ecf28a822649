"""The steps of a request, each a function that checks its arguments and calls primitives.

A step is one NumPy call, with NumPy's rules for shapes and dtypes. Its parameters of type `Value`
are its operands, and the others are its options. The server runs these functions to read a request,
and the tracer runs them to learn each result's shape and dtype.
"""

from collections.abc import Callable
from importlib import import_module
from pkgutil import iter_modules
from typing import Any

STEPS: dict[str, Callable[..., Any]] = {}
for _module in iter_modules(__path__):
    STEPS |= getattr(import_module(f"{__name__}.{_module.name}"), "STEPS", {})
