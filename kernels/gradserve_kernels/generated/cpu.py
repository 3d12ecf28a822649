"""Loads a generated function on its first use, and calls it on blocks of tiles, on all threads."""

import ctypes
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

import llvmlite.binding as llvm
import numpy as np
from numba.core.compiler_lock import global_compiler_lock

from gradserve_kernels.generated import ENTRY, FIRST_BUFFER, PARTIALS, Generated, Total
from gradserve_kernels.runtime.compiling import loading
from gradserve_kernels.runtime.cpu.threads import in_parallel
from gradserve_kernels.runtime.job import Array
from gradserve_kernels.runtime.lanes import ceil_div

# A block has at most this much work, which takes a few milliseconds.
MOST_BLOCK_WORK = 1 << 24
# So much work takes about as long as one element takes the fixed kernels.
WORK_PER_ELEMENT = 8
_OPS: dict[str, np.ufunc] = {"Sum": np.add, "Max": np.maximum, "Min": np.minimum}
_FUNCTION = ctypes.CFUNCTYPE(None, ctypes.c_void_p)


class _Loaded(NamedTuple):
    """The engine owns the function's memory, and frees it when it is gone."""

    function: Callable[[int], None]
    engine: Any


_loaded: WeakKeyDictionary[Generated, _Loaded] = WeakKeyDictionary()


def run(kernel: Generated, literals: Sequence[float] = (), **tensors: Array) -> None:
    function, _ = _loaded.get(kernel) or _loaded.setdefault(kernel, _load(kernel))
    # The blocks do not depend on the number of threads, so neither do the bits.
    blocks = max(kernel.most_blocks, ceil_div(kernel.work, MOST_BLOCK_WORK))
    step = ceil_div(kernel.tiles, blocks)
    words = np.empty((kernel.most_blocks, FIRST_BUFFER + len(tensors) + len(literals)), np.int64)
    addresses = [tensors[name].ctypes.data for name in kernel.parameters]
    words[:, FIRST_BUFFER:] = addresses + kernel.literal_words(literals)
    # The first row has the totals so far.
    partials = np.empty((1 + len(words), kernel.width), np.int64)
    words[:, PARTIALS] = partials.ctypes.data + 8 * kernel.width * np.arange(1, len(partials))
    start, stride = words.ctypes.data, words.strides[0]

    def run_blocks(first: int, last: int) -> None:
        for block in range(first, last):
            function(start + block * stride)

    for first in range(0, kernel.tiles, step * len(words)):
        firsts = np.arange(first, min(first + step * len(words), kernel.tiles), step)
        count = len(firsts)
        words[:count, 0], words[:count, 1] = firsts, np.minimum(firsts + step, kernel.tiles)
        in_parallel(
            run_blocks, count, count * step * kernel.work // kernel.tiles // WORK_PER_ELEMENT
        )
        for total in kernel.totals:
            own = _part(partials, total)
            own[0] = _OPS[total.op].reduce(own[not first : 1 + count])
    for total in kernel.totals:
        found, out = _part(partials, total)[0], tensors[f"out{total.output}"]
        out.reshape(-1)[:] = (found / total.divisor if total.divisor > 1 else found).astype(
            out.dtype
        )


def workspace(kernel: Generated, **tensors: Array) -> int:
    return 8 * kernel.most_blocks * (FIRST_BUFFER + len(tensors) + len(kernel.literals))


def _part(partials: Array, total: Total) -> Array:
    return partials[:, total.start : total.start + total.size].view(total.wide_dtype)


def _load(kernel: Generated) -> _Loaded:
    # LLVM's global state is shared with Numba's compiler.
    with loading(), global_compiler_lock:
        machine = llvm.Target.from_default_triple().create_target_machine(jit=True)
        engine = llvm.create_mcjit_compiler(llvm.parse_assembly(""), machine)
        engine.add_object_file(llvm.ObjectFileRef.from_data(kernel.binary))
        engine.finalize_object()
        return _Loaded(_FUNCTION(engine.get_function_address(ENTRY)), engine)
