"""Cuts a reduction into chunks that stay in the cache, each a matrix with a lane to a row."""

import math
from collections.abc import Callable, Container, Sequence
from typing import Any, TypeVar

import numpy as np

from gradserve_core.dtypes import DType, Shape
from gradserve_kernels.runtime.cpu.threads import parallel_map
from gradserve_kernels.runtime.job import Array
from gradserve_kernels.runtime.lanes import ceil_div
from gradserve_kernels.runtime.supervision import checkpoint

Result = TypeVar("Result")
Index = tuple[slice, ...]
Mapper = Callable[[Callable[[Index], Any], Sequence[Index]], list[Any]]

CHUNK_ELEMENTS = 1 << 17
# NumPy is fast along rows this long. Across rows it adds in sequence, so no more than this many.
ROW = 256
SHORT_LANE = 32


class Boxes(Sequence[Index]):
    """Cuts a shape into boxes of at most `room` elements, in C order. `size` is that of one.

    A box is worked out when it is asked for, since a broadcast tensor can have millions.
    """

    def __init__(self, shape: Sequence[int], room: int) -> None:
        # For each axis, innermost first: a box's length, and how many boxes lie along it.
        self._cuts: list[tuple[int, int]] = []
        self.size = self._count = 1
        for length in reversed(shape):
            step = ceil_div(length, ceil_div(length, max(1, room // self.size)))
            self._cuts.append((step, ceil_div(length, step)))
            self.size *= step
            self._count *= ceil_div(length, step)

    def __len__(self) -> int:
        return self._count

    def __getitem__(self, number: Any) -> Any:
        if not 0 <= number < self._count:
            raise IndexError(number)
        box = []
        for step, count in self._cuts:
            number, place = divmod(number, count)
            box.append(slice(place * step, (place + 1) * step))
        return tuple(box[::-1])


class Chunks:
    """A group is a box of lanes, and its parts are boxes of positions in those lanes."""

    def __init__(self, shape: Shape, reduced: Container[int]) -> None:
        self._reduced = [axis for axis in range(len(shape)) if axis in reduced]
        self._kept = [axis for axis in range(len(shape)) if axis not in reduced]
        self._size = math.prod(shape)
        last_reduced = max((axis for axis in self._reduced if shape[axis] > 1), default=-1)
        wide = math.prod(shape[last_reduced + 1 :]) >= SHORT_LANE
        self.parts = Boxes([shape[n] for n in self._reduced], ROW if wide else CHUNK_ELEMENTS)
        self.groups = Boxes([shape[n] for n in self._kept], CHUNK_ELEMENTS // self.parts.size)
        self._lanes_innermost = wide or self.parts.size <= SHORT_LANE

    def each_group(self, work: Callable[[Index, Mapper], None]) -> None:
        """Calls `work(group, map)`. Threads share out the groups, or else each `map`."""
        if len(self.groups) >= len(self.parts):
            parallel_map(lambda group: work(group, _serial_map), self.groups, self._size)
            return
        each = self._size // len(self.groups)
        for group in self.groups:
            work(group, lambda function, parts: parallel_map(function, parts, each))

    def read(self, array: Array, group: Index, part: Index | None, dtype: DType) -> Array:
        """A new matrix. With no part, `array` has one element for each lane."""
        view = self._view(array, group, part)
        if self._lanes_innermost:
            lanes = math.prod(view.shape[len(self._reduced) :])
            return view.astype(dtype, order="C").reshape(-1, lanes).T
        return view.astype(dtype, order="C").reshape(math.prod(view.shape[: len(self._kept)]), -1)

    def write(self, array: Array, group: Index, part: Index | None, matrix: Array) -> None:
        view = self._view(array, group, part)
        view[...] = (matrix.T if self._lanes_innermost else matrix).reshape(view.shape)

    def _view(self, array: Array, group: Index, part: Index | None) -> Array:
        part = part or (slice(None),) * len(self._reduced)
        if self._lanes_innermost:
            return array.transpose(self._reduced + self._kept)[part + group]
        return array.transpose(self._kept + self._reduced)[group + part]


def _serial_map(function: Callable[[Index], Result], parts: Sequence[Index]) -> list[Result]:
    results = []
    for part in parts:
        checkpoint()
        results.append(function(part))
    return results


def add_columns(columns: Sequence[Array]) -> Array:
    """Pairwise, which NumPy does only along rows."""
    if len(columns) == 1:
        return columns[0]
    return np.hstack(columns).copy(order="C").sum(1, columns[0].dtype, keepdims=True)


def fill(target: Array, source: Array) -> None:
    """`target[...] = source`, on several threads."""
    if target.size == 0:
        return
    source = np.broadcast_to(source, target.shape)
    parts = Boxes(target.shape, 8 * CHUNK_ELEMENTS)
    parallel_map(lambda box: np.copyto(target[*box, ...], source[*box, ...]), parts, target.size)
