"""Cuts a reduction into chunks that stay in the cache, each a matrix with a lane to a row."""

import itertools
import math
from collections.abc import Callable, Container, Sequence
from typing import Any, TypeVar

import numpy as np

from gradserve_core.dtypes import DType, Shape
from gradserve_kernels.cpu.threads import parallel_map
from gradserve_kernels.job import Array
from gradserve_kernels.lanes import ceil_div

Result = TypeVar("Result")
Index = tuple[slice, ...]
Mapper = Callable[[Callable[[Index], Any], Sequence[Index]], list[Any]]

CHUNK_ELEMENTS = 1 << 17
# NumPy is fast along rows this long. Across rows it adds in sequence, so no more than this many.
ROW = 256
SHORT_LANE = 32


class Chunks:
    """A group is a box of lanes, and its parts are boxes of positions in those lanes."""

    def __init__(self, shape: Shape, reduced: Container[int]) -> None:
        self._reduced = [axis for axis in range(len(shape)) if axis in reduced]
        self._kept = [axis for axis in range(len(shape)) if axis not in reduced]
        self._size = math.prod(shape)
        last_reduced = max((axis for axis in self._reduced if shape[axis] > 1), default=-1)
        wide = math.prod(shape[last_reduced + 1 :]) >= SHORT_LANE
        self.parts, length = boxes(shape, self._reduced, ROW if wide else CHUNK_ELEMENTS)
        self.groups, _ = boxes(shape, self._kept, CHUNK_ELEMENTS // length)
        self._lanes_innermost = wide or length <= SHORT_LANE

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
    return [function(part) for part in parts]


def boxes(shape: Shape, axes: Sequence[int], room: int) -> tuple[list[Index], int]:
    """Boxes over `axes` of at most `room` elements, inner axes first; and the size of one."""
    cuts, size = [], 1
    for axis in reversed(axes):
        step = ceil_div(shape[axis], ceil_div(shape[axis], max(1, room // size)))
        cuts.append([slice(start, start + step) for start in range(0, shape[axis], step)])
        size *= step
    return list(itertools.product(*reversed(cuts))), size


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
    parts, _ = boxes(target.shape, range(target.ndim), 8 * CHUNK_ELEMENTS)
    parallel_map(lambda box: np.copyto(target[*box, ...], source[*box, ...]), parts, target.size)
