"""What a buffer turns into, in place, when a traced value is written into its memory."""

from typing import Any, NoReturn

import numpy as np
from numpy.lib.mixins import NDArrayOperatorsMixin

from gradserve.tracing import refusals
from gradserve.tracing.values import RULES, Traced, View
from gradserve_core.errors import TraceError


class Written(Traced, np.ndarray[Any, Any]):  # type: ignore[misc]
    """It is a view of all of `traced`, which rules are given in its place."""

    traced: Traced
    # These hide ndarray's own, which describe the elements that have been taken away.
    shape: Any = None
    dtype: Any = None
    # pandas leaves a ufunc to an ndarray only if that outranks it.
    __array_priority__: Any = 5000

    @staticmethod
    def replace(buffer: Any, traced: Traced) -> None:
        # Compiled code reads any ndarray's memory directly, so it must find only refusals there.
        state: Any = 1, buffer.shape, np.dtype(object), False, [_Gone(traced)] * buffer.size
        np.ndarray.__setstate__(buffer, state)
        buffer.__class__ = Written
        Traced.__init__(buffer, traced.recorder, traced.name, traced.shape, traced.dtype)
        buffer.traced, buffer.is_contiguous = traced, traced.is_contiguous
        buffer.as_array().viewing(View(traced, lambda x: x, lambda x, new: new))

    def __getitem__(self, index: object) -> Any:
        return self.traced[index]

    def __setitem__(self, index: object, value: object) -> None:
        self.traced[index] = value

    __str__ = Traced.__repr__


for _name in set(dir(np.ndarray)) - {*dir(Traced), "shape", "dtype"}:
    if _name[0] != "_":
        setattr(Written, _name, property(lambda self, name=_name: getattr(self.traced, name)))  # type: ignore[misc]


class _Gone(NDArrayOperatorsMixin):
    """Each element of a written buffer, as code that knows nothing of tracing sees it."""

    def __init__(self, traced: Traced) -> None:
        self._described = repr(traced)

    def _refuse(self, *arguments: object, **options: object) -> NoReturn:
        raise TraceError(refusals.no_elements("array", self._described, RULES))

    __array_ufunc__ = __bool__ = __float__ = __complex__ = __int__ = __index__ = _refuse

    def __getattr__(self, name: str) -> NoReturn:
        # NumPy computes np.exp of an object by calling its method `exp`.
        if name.startswith("_"):
            raise AttributeError(name)
        self._refuse()
