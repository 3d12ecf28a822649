"""Makes modules that have every name of a NumPy or SciPy module, and that trace its functions."""

from collections.abc import Callable
from importlib import import_module
from typing import Any

from gradserve.tracing.trees import flatten
from gradserve.tracing.values import Symbolic, apply


def mirror(original: str) -> Callable[[str], Any]:
    """The `__getattr__` of a module that stands for the one of that name."""

    def lookup(name: str) -> Any:
        found, title = getattr(import_module(original), name), f"{original}.{name}"

        def call(*arguments: Any, **options: Any) -> Any:
            if any(isinstance(x, Symbolic) for x in flatten((arguments, options))[0]):
                return apply(title, title, arguments, options)
            return found(*arguments, **options)

        return call

    return lookup
