"""Computes sums, products and maxima on the CPU."""

import math
from collections.abc import Callable
from functools import reduce

import numpy as np

from gradserve_kernels.reduce.forward import Fold
from gradserve_kernels.runtime.cpu.chunks import CHUNK_ELEMENTS, Chunks, Index, Mapper, add_columns
from gradserve_kernels.runtime.cpu.threads import elements_in_hand
from gradserve_kernels.runtime.job import Array


def run(fold: Fold, x: Array, out: Array) -> None:
    """Reduces `x` into `out`. Unlike most kernels' inputs, `x` may be strided."""
    x, chunks = x.reshape(fold.shape), Chunks(fold.shape, fold.axes)
    out = out.reshape([1 if axis in fold.axes else size for axis, size in enumerate(fold.shape)])
    is_exact = x.dtype.kind == "i" or fold.rule == "MaxFold"
    wide = x.dtype if is_exact else np.promote_types(x.dtype, "f8")
    of_rows, of_parts = _RULES[fold.rule]

    def work(group: Index, over: Mapper) -> None:
        parts = over(lambda part: of_rows(chunks.read(x, group, part, wide)), chunks.parts)
        total = of_parts(parts)
        chunks.write(out, group, None, total if fold.scale == 1 else total * fold.scale)

    chunks.each_group(work)


def workspace(fold: Fold, x: Array, out: Array) -> int:
    itemsize = 16 if x.dtype.kind == "c" else 8
    return elements_in_hand(math.prod(fold.shape), CHUNK_ELEMENTS) * 4 * itemsize


def _product(rows: Array) -> Array:
    """Multiplies along each row. A row with a zero gives zero, even if the rest overflows."""
    return np.where(rows.all(1, keepdims=True), rows.prod(1, keepdims=True), 0)


_RULES: dict[str, tuple[Callable[..., Array], Callable[..., Array]]] = {
    "SumFold": (lambda rows: rows.sum(1, rows.dtype, keepdims=True), add_columns),
    "ProdFold": (_product, lambda parts: _product(np.hstack(parts))),
    "MaxFold": (lambda rows: rows.max(1, keepdims=True), lambda parts: reduce(np.maximum, parts)),
}
