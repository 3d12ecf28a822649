"""Each op's forward, in a few of a framework's own functions."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any

from gradserve.adapters.operation import Operation


class Framework(ABC):
    """Nothing here is ever differentiated."""

    @abstractmethod
    def reduce(self, op: str, x: Any, axes: Sequence[int], keepdim: bool) -> Any:
        """sum, mean, prod, amax, amin or logsumexp."""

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
        """A copy of x with `x[index] = value` done. No step is negative."""

    def forward(self, operation: Operation, inputs: Sequence[Any]) -> list[Any]:
        """The result, and for topk its indices."""
        op, x, axes, keepdim = operation.op, inputs[0], operation.axes, operation.keepdim
        if op == "cumprod":
            return [self._scanned(operation, x)]
        if op == "topk":
            return list(self.topk(x, operation.k, axes[0], operation.largest))
        if op == "set_value":
            return [self._with_value(x, operation.unpacked_index, inputs[1])]
        if op == "p_norm":
            return [self.norm(x, operation.porder, axes, keepdim)]
        return [self.reduce(op, x, axes, keepdim)]

    def _scanned(self, operation: Operation, x: Any) -> Any:
        (axis,) = operation.axes
        x = self.flip(x, [axis]) if operation.reverse else x
        if operation.exclusive:
            before = (slice(None),) * axis
            x = self.assigned(x, (*before, slice(1, None)), x[(*before, slice(-1))])
            x = self.assigned(x, (*before, slice(1)), 1)
        x = self.cumprod(x, axis)
        return self.flip(x, [axis]) if operation.reverse else x

    def _with_value(self, x: Any, index: tuple[Any, ...], value: Any) -> Any:
        """PyTorch has no negative steps, so those axes are flipped, assigned and flipped back."""
        entries, flipped, axis = list(index), [], 0
        for place, entry in enumerate(index):
            if entry is ...:
                axis = x.ndim - sum(each is not None for each in index[place + 1 :])
            elif entry is not None:
                if isinstance(entry, slice) and (entry.step or 1) < 0:
                    start, stop, step = entry.indices(last := int(x.shape[axis]))
                    entries[place] = slice(last - 1 - start, last - 1 - stop, -step)
                    flipped.append(axis)
                axis += 1
        if not flipped:
            return self.assigned(x, index, value)
        return self.flip(self.assigned(self.flip(x, flipped), tuple(entries), value), flipped)
