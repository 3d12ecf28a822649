"""Computes each op's forward from a few of a framework's own functions."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any

from gradserve.adapters.op_spec import OpSpec


class Framework(ABC):
    """The functions that a framework must supply. The framework never differentiates them."""

    @abstractmethod
    def reduce(self, op: str, x: Any, axes: Sequence[int], keepdim: bool) -> Any:
        """Reduces x by `op`, which is sum, mean, prod, amax, amin or logsumexp."""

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

    def forward(self, spec: OpSpec, inputs: Sequence[Any]) -> list[Any]:
        """Returns the op's result, followed for topk by its indices."""
        op, x, axes, keepdim = spec.op, inputs[0], spec.axes, spec.keepdim
        if op == "cumprod":
            return [self._cumprod_with_options(spec, x)]
        if op == "topk":
            return list(self.topk(x, spec.k, axes[0], spec.largest))
        if op == "set_value":
            return [self._set_value(x, spec.unpacked_index, inputs[1])]
        if op == "p_norm":
            return [self.norm(x, spec.porder, axes, keepdim)]
        return [self.reduce(op, x, axes, keepdim)]

    def _cumprod_with_options(self, spec: OpSpec, x: Any) -> Any:
        (axis,) = spec.axes
        x = self.flip(x, [axis]) if spec.reverse else x
        if spec.exclusive:
            before = (slice(None),) * axis
            x = self.assigned(x, (*before, slice(1, None)), x[(*before, slice(-1))])
            x = self.assigned(x, (*before, slice(1)), 1)
        x = self.cumprod(x, axis)
        return self.flip(x, [axis]) if spec.reverse else x

    def _set_value(self, x: Any, index: tuple[Any, ...], value: Any) -> Any:
        """Assigns with any steps. PyTorch has no negative ones, so those axes are flipped first."""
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
