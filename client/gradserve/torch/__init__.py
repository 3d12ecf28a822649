"""Brings gradserve's derivatives to PyTorch."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch

from gradserve.adapters.calls import Description
from gradserve.adapters.functions import Leaf
from gradserve.adapters.offload import OffloadBase
from gradserve.adapters.skeletons import Skeleton
from gradserve.torch import compiled, eager
from gradserve.torch.tensors import TORCH, dtype_name

__all__ = ["Offload"]


class Offload(OffloadBase):
    __doc__ = OffloadBase.__doc__
    _framework = TORCH

    def _traced(
        self, source: int, arguments: Skeleton, leaves: tuple[Leaf, ...]
    ) -> tuple[int, Skeleton, object]:
        # torch.compile cannot take a NumPy array for a constant, so one breaks its graph.
        if not torch.compiler.is_compiling() or _holds_array(arguments):
            return _trace_eagerly(self, source, arguments, leaves)
        return *compiled.traced(source, arguments, leaves), None

    def _dtype_name(self, value: Any) -> str:
        return dtype_name(value) if isinstance(value, torch.Tensor) else ""

    def _apply(self, described: Description, *inputs: Any) -> Sequence[Any]:
        is_traced = torch.compiler.is_compiling() or torch._C._len_torch_dispatch_stack()
        if not (is_traced or inputs[0].is_meta or torch.jit.is_tracing()):
            return eager.apply(described, self._engine, inputs)
        # A custom op has no rules for torch.func, and PyTorch would give its tangents as zeros.
        apply = _apply_eagerly if eager.is_transforming() else compiled.apply
        return apply(described, self._engine, inputs)

    def _cast(self, x: Any, dtype: Any) -> Any:
        return x.to(dtype)

    def _cast_like(self, x: Any, value: Any) -> Any:
        if isinstance(value, torch.Tensor):
            return value.to(x.device, x.dtype)
        return torch.as_tensor(value, dtype=x.dtype, device=x.device)


def _holds_array(value: Any) -> bool:
    if isinstance(value, (dict, list, tuple)):
        items = value.values() if isinstance(value, dict) else value
        return any([_holds_array(each) for each in items])  # noqa: C419
    return isinstance(value, np.ndarray)


def _index_as_written(self: Any, item: Any) -> Any:
    return (item,) if self.maketuple and not isinstance(item, tuple) else item


# Where torch.compile gives up on a frame, it would otherwise go on to compile these.
_apply_eagerly: Callable[..., Sequence[Any]] = torch.compiler.disable(eager.apply)
_trace_eagerly: Callable[..., tuple[int, Skeleton, object]] = torch.compiler.disable(
    OffloadBase._traced
)
# Without this, torch.compile would stop at `np.s_[...]`, the way to write set_value's index.
torch.compiler.substitute_in_graph(type(np.s_).__getitem__)(_index_as_written)
