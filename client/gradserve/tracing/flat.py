"""`x.flat`, for a stand-in or a buffer."""

from collections.abc import Iterator
from functools import cached_property
from typing import Any

import numpy as np
from numpy.lib.mixins import NDArrayOperatorsMixin


class Flat(NDArrayOperatorsMixin):
    """The elements in C order. It holds the array itself, so it sees every later write."""

    def __init__(self, base: Any) -> None:
        self.base = base

    def __len__(self) -> int:
        return int(self.base.size)

    def __getitem__(self, index: Any) -> Any:
        return self.base.reshape(-1)[index].copy()

    def __setitem__(self, index: Any, value: Any) -> None:
        flat = self.copy()
        # Too few values are repeated. A traced mask, whose count is unknown, takes one number.
        flat[index] = np.resize(value, flat[index].shape) if np.ndim(value) else value
        self.base[...] = flat.reshape(self.base.shape)

    @cached_property
    def _elements(self) -> Iterator[Any]:
        return (self.base[place] for place in np.ndindex(self.base.shape))

    def __iter__(self) -> Iterator[Any]:
        return self._elements

    def __next__(self) -> Any:
        return next(self._elements)

    def copy(self) -> Any:
        return self.base.flatten()

    def __array__(self, dtype: Any = None, copy: Any = None) -> Any:
        return np.asarray(self.copy(), dtype)
