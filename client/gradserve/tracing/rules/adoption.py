"""Turns a buffer into a stand-in, together with every view of its memory."""

import itertools
import math
from typing import Any

import numpy as np

from gradserve.tracing.buffers import Buffer, plain
from gradserve.tracing.rules.copies import copied
from gradserve.tracing.rules.creation import compacted, filled
from gradserve.tracing.rules.shapes import read_only, reshaped
from gradserve.tracing.steps import active_trace, lift
from gradserve.tracing.values import RULES, Traced, View
from gradserve.tracing.written import Written
from gradserve_core.dtypes import Shape

# An axis of a view: its length, and its stride in elements.
Run = tuple[int, int]


class Current(Traced):
    """Whatever a buffer holds at each moment, as the parent of a traced view such as `table[i]`."""

    def __init__(self, buffer: Buffer) -> None:
        super().__init__(active_trace(), "", buffer.shape, buffer.dtype)
        self._buffer, self.is_array = buffer, True

    @property
    def name(self) -> str:
        return lift(self._buffer).name

    def overwrite(self, new: Traced) -> None:
        RULES["overwrite"](self._buffer, new, "a write")


def adopt(buffer: Buffer, title: str) -> None:
    memory, buffers = buffer.claim(title)
    # With its axes in order of their strides, the array that owns the memory is in C order.
    whole = memory.owner.transpose(np.argsort(memory.owner.strides, stable=True)[::-1])
    if buffer.size == whole.size and buffer.flags.c_contiguous:
        # Later writes are likely to come the same way, and then they need no reshape.
        whole = plain(buffer)
    root = copied(compacted(whole), "C")
    for each in buffers:
        Written.replace(each, _stand_in(root, whole, plain(each)))


def _stand_in(root: Traced, whole: Any, part: Any) -> Traced:
    """The view of `root` that `part` is of `whole`."""
    if not part.size:
        return filled(part.shape, 0, part.dtype)
    offset = (part.ctypes.data - whole.ctypes.data) // part.itemsize
    strides = [stride // part.itemsize for stride in part.strides]
    view: Traced | None = _sliced(root, offset, part.shape, strides)
    if view is None:
        view = _gathered(root, offset, part.shape, strides)
    if not part.flags.writeable:
        view = read_only(view, copied, "a read-only array's index")
    view.is_contiguous = part.flags.c_contiguous
    return view


def _sliced(root: Traced, offset: int, shape: Shape, strides: list[int]) -> Any:
    """It is None unless the view is a slice of the root, or of a reshape of the root."""
    axes = sorted((n for n in range(len(shape)) if shape[n] > 1), key=lambda n: -abs(strides[n]))
    runs = [(shape[n], strides[n]) for n in axes]
    if not all(stride for _, stride in runs):
        return None
    units = [root.size, *(abs(stride) for _, stride in runs[:-1]), 1]
    for layout in (root.shape, tuple(a // b for a, b in itertools.pairwise(units))):
        if math.prod(layout) == root.size and (index := _index(layout, offset, runs)):
            part = (root if layout == root.shape else root.reshape(layout))[index]
            part = part if axes == sorted(axes) else part.transpose(np.argsort(axes))
            if part.shape == root.shape == shape and part.origin.parent is root:
                return part if min(strides, default=0) < 0 else root
            return part if part.shape == shape else part.reshape(shape)
    return None


def _index(layout: Shape, offset: int, runs: list[Run]) -> tuple[Any, ...] | None:
    """The index that takes those runs out of an array of shape `layout`, if there is one."""
    index: list[Any] = []
    left = list(runs)
    for axis, size in enumerate(layout):
        start = offset // (unit := math.prod(layout[axis + 1 :])) % size
        length, stride = left[0] if left else (0, 0)
        step = stride // unit
        if left and not stride % unit and 0 <= start + (length - 1) * step < size:
            end = start + length * step
            index.append(slice(start, end if end >= 0 else None, step))
            del left[0]
        else:
            index.append(start)
    return None if left else (*index, ...)


def _gathered(root: Traced, offset: int, shape: Shape, strides: list[int]) -> Traced:
    grids = np.indices(shape, sparse=True)
    positions = offset + sum(grid * stride for grid, stride in zip(grids, strides, strict=True))

    def read(x: Traced) -> Any:
        return reshaped(x, (x.size,))[positions]

    def write(x: Traced, new: Traced) -> Traced:
        flat = reshaped(x, (x.size,))
        flat[positions] = new
        return reshaped(flat, x.shape)

    return copied(read(root)).viewing(View(root, read, write))
