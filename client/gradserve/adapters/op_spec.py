"""Describes a differentiable call in plain values, which are all that a compiled program holds."""

import operator
from collections.abc import Sequence
from typing import Any, NamedTuple

from gradserve_core.errors import InvalidArgumentError

SECOND_DERIVATIVE = (
    "gradserve computes first derivatives only; for a second one, use the framework's own op"
)
# A packed index has four integers per entry: one of these kinds, and then a slice's bounds or an
# integer's value. `_ABSENT` stands for a bound that is None.
_NEW_AXIS, _ELLIPSIS, _INTEGER, _SLICE = range(4)
_ABSENT = -(2**62)


class OpSpec(NamedTuple):
    """Names an op, its options, and the engine that computes its gradient.

    `engine` and `graph` are keys in `registry`. The engine is a client, or the kernels in this
    process. The inputs have at least one axis, unless the op is a graph. No axis is negative.
    """

    op: str
    engine: int
    axes: Sequence[int] = ()
    keepdim: bool = False
    exclusive: bool = False
    reverse: bool = False
    ties: str = "split"
    porder: float = 2.0
    epsilon: float = 0.0
    k: int = 0
    largest: bool = True
    packed_index: Sequence[int] = ()
    graph: int = 0

    @property
    def reads_inputs(self) -> bool:
        """This is true if the backward needs the inputs' values, and not only their shapes."""
        return self.op not in ("sum", "mean", "topk", "set_value")

    @property
    def unpacked_index(self) -> tuple[Any, ...]:
        entries = []
        for at in range(0, len(self.packed_index), 4):
            kind, *numbers = self.packed_index[at : at + 4]
            bounds = [None if number == _ABSENT else number for number in numbers]
            entries.append([None, ..., numbers[0], slice(*bounds)][kind])
        return tuple(entries)


def pack_index(index: Any) -> list[int]:
    """Encodes an index as integers. `OpSpec.unpacked_index` decodes it."""
    packed: list[int] = []
    for entry in index if isinstance(index, tuple) else (index,):
        if entry is None or entry is ...:
            packed += [_NEW_AXIS if entry is None else _ELLIPSIS, 0, 0, 0]
        elif isinstance(entry, slice):
            bounds = (entry.start, entry.stop, entry.step)
            packed += [_SLICE, *[_ABSENT if n is None else operator.index(n) for n in bounds]]
        elif isinstance(entry, bool | list | tuple) or _is_array_or_mask(entry):
            detail = "index may hold only integers, slices, None and ..., not arrays or masks"
            raise InvalidArgumentError(detail, "index")
        else:
            packed += [_INTEGER, operator.index(entry), 0, 0]
    return packed


def _is_array_or_mask(entry: Any) -> bool:
    return hasattr(entry, "dtype") and (entry.ndim > 0 or "bool" in str(entry.dtype).lower())
