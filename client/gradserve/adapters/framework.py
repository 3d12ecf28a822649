"""The few things that the shared code asks of a framework."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from gradserve_core.dtypes import DType


class Framework(ABC):
    """The framework never differentiates these functions."""

    # topk's indices have this dtype.
    index_dtype: DType = np.dtype(np.int64)

    @abstractmethod
    def reduce(self, name: str, x: Any, axes: Sequence[int], keepdim: bool) -> Any:
        """Reduces x by the function of that name: sum, mean, prod, amax, amin or logsumexp."""

    @abstractmethod
    def norm(self, x: Any, order: float, axes: Sequence[int], keepdim: bool) -> Any: ...

    @abstractmethod
    def cumprod(self, x: Any, axis: int) -> Any: ...

    @abstractmethod
    def flip(self, x: Any, axes: Sequence[int]) -> Any: ...

    @abstractmethod
    def topk(self, x: Any, k: int, axis: int, largest: bool) -> Sequence[Any]: ...

    @abstractmethod
    def assigned(self, x: Any, index: tuple[Any, ...], value: Any) -> Any:
        """Returns a copy of x after `x[index] = value`. No slice has a negative step."""

    def held_as(self, dtype: DType) -> DType:
        """Returns the dtype in which the framework holds a result of this one."""
        return dtype

    def opened(self, node: Any) -> tuple[list[Any], Callable[[list[Any]], Any]] | None:
        """For a container of the framework's own, gives its items and a way to refill it."""
        return None
