"""Loads a generated function on its first use, and calls it on blocks of tiles, on all threads."""

import ctypes
import operator
from collections.abc import Callable, Sequence
from typing import Any
from weakref import WeakKeyDictionary

import llvmlite.binding as llvm
import numpy as np
from numba.core.compiler_lock import global_compiler_lock

from gradserve_core.dtypes import DType
from gradserve_kernels.generated import ENTRY, FIRST_BUFFER, PARTIALS, Generated, Total
from gradserve_kernels.runtime.compiling import loading
from gradserve_kernels.runtime.cpu.threads import ELEMENTS_PER_THREAD, in_parallel
from gradserve_kernels.runtime.job import Array
from gradserve_kernels.runtime.lanes import ceil_div
from gradserve_kernels.runtime.supervision import checkpoint

# A block has at most this much work, which takes a few milliseconds.
MOST_BLOCK_WORK = 1 << 24
# So much work takes about as long as one element takes the fixed kernels.
WORK_PER_ELEMENT = 8
_OPS: dict[str, np.ufunc] = {"Sum": np.add, "Max": np.maximum, "Min": np.minimum}
_FUNCTION = ctypes.CFUNCTYPE(None, ctypes.c_void_p)


class _Loaded:
    """A kernel's function, and what all of its calls share. It must not hold the kernel."""

    def __init__(self, kernel: Generated) -> None:
        # The engine owns the function's memory, and frees it when it is gone.
        self.function, self._engine = _load(kernel)
        self.parameters, self.width = kernel.parameters, kernel.width
        self.totals = [(each, each.wide_dtype, f"out{each.output}") for each in kernel.totals]
        # The blocks do not depend on the number of threads, so neither do the bits.
        blocks = max(kernel.most_blocks, ceil_div(kernel.work, MOST_BLOCK_WORK))
        self.step = ceil_div(kernel.tiles, blocks)
        # Each row has a block's first tile, the one past its last, and its partial totals' offset.
        rows = np.arange(min(kernel.most_blocks, ceil_div(kernel.tiles, self.step)))
        ends = np.minimum(self.step * (rows + 1), kernel.tiles)
        self.heads = np.stack([self.step * rows, ends, 8 * self.width * (rows + 1)], axis=1)
        self._literals: tuple[Sequence[float], list[int]] = (), []

    def literal_words(self, kernel: Generated, numbers: Sequence[float]) -> list[int]:
        """A program passes the very same objects each time. Equal ones may be 0.0 and -0.0."""
        last, words = self._literals
        if len(last) != len(numbers) or not all(map(operator.is_, last, numbers)):
            self._literals = _, words = tuple(numbers), kernel.literal_words(numbers)
        return words


_loaded: WeakKeyDictionary[Generated, _Loaded] = WeakKeyDictionary()


def run(kernel: Generated, literals: Sequence[float] = (), **tensors: Array) -> None:
    loaded = _loaded.get(kernel) or _loaded.setdefault(kernel, _Loaded(kernel))
    function, step, rows = loaded.function, loaded.step, len(loaded.heads)
    # The first row has the totals so far.
    partials = np.empty((1 + rows, loaded.width), np.int64)
    addresses = [tensors[name].ctypes.data for name in loaded.parameters]
    shared = [0, 0, partials.ctypes.data, *addresses, *loaded.literal_words(kernel, literals)]
    words = np.empty((rows, len(shared)), np.int64)
    words[:] = shared
    words[:, : PARTIALS + 1] += loaded.heads
    start, stride = words.ctypes.data, 8 * len(shared)

    def run_blocks(first: int, last: int) -> None:
        for block in range(first, last):
            function(start + block * stride)

    totals = [(total, _part(partials, total, wide), name) for total, wide, name in loaded.totals]
    for first in range(0, kernel.tiles, step * rows):
        if first:
            words[:, :PARTIALS] = np.minimum(first + loaded.heads[:, :PARTIALS], kernel.tiles)
        count = min(rows, ceil_div(kernel.tiles - first, step))
        elements = count * step * kernel.work // kernel.tiles // WORK_PER_ELEMENT
        if elements < ELEMENTS_PER_THREAD:
            checkpoint()
            run_blocks(0, count)
        else:
            in_parallel(run_blocks, count, elements)
        for total, own, _ in totals:
            own[0] = _OPS[total.op].reduce(own[not first : 1 + count])
    for total, own, name in totals:
        found, out = own[0] / total.divisor if total.divisor > 1 else own[0], tensors[name]
        out.reshape(-1)[:] = found.astype(out.dtype)


def workspace(kernel: Generated, **tensors: Array) -> int:
    return 8 * kernel.most_blocks * (FIRST_BUFFER + len(tensors) + len(kernel.literals))


def _part(partials: Array, total: Total, dtype: DType) -> Array:
    return partials[:, total.start : total.start + total.size].view(dtype)


def _load(kernel: Generated) -> tuple[Callable[[int], None], Any]:
    # LLVM's global state is shared with Numba's compiler.
    with loading(), global_compiler_lock:
        machine = llvm.Target.from_default_triple().create_target_machine(jit=True)
        engine = llvm.create_mcjit_compiler(llvm.parse_assembly(""), machine)
        engine.add_object_file(llvm.ObjectFileRef.from_data(kernel.binary))
        engine.finalize_object()
        return _FUNCTION(engine.get_function_address(ENTRY)), engine
