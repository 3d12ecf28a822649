"""Runs bytecode with NumPy, on chunks that stay in the cache."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

# The special functions use it, and by the time of their first call no file descriptor may be free.
import scipy.special  # noqa: F401

from gradserve_core.dtypes import DType
from gradserve_core.primitives.elementwise_rules import ELEMENTWISE
from gradserve_kernels.elementwise import (
    NOTHING,
    STACK,
    Bytecode,
    StridedView,
    random,
    takes_stack,
    work_of,
)
from gradserve_kernels.runtime.cpu.chunks import Boxes
from gradserve_kernels.runtime.cpu.threads import elements_in_hand, parallel_map
from gradserve_kernels.runtime.job import Array
from gradserve_kernels.runtime.supervision import checkpoint

CHUNK_ELEMENTS = 1 << 16
# The boxes' sums are Python objects until they are added, so only this many are kept at once.
BOXES_AT_ONCE = 1024
# An op with this much work may take a good part of a second for one chunk.
HEAVY_WORK = 16
# The special functions work in float64, and hold this many chunks at most.
SPECIAL_WORK, SPECIAL_CHUNKS = 8, 56
_FUNCTIONS = {name: each.function for name, each in ELEMENTWISE.items()}
_FUNCTIONS |= {"copy": np.asarray, **random.FUNCTIONS}


def run(bytecode: Bytecode, out: Array, literals: Sequence[float] = (), **inputs: Array) -> None:
    shape, machine = bytecode.target.shape or (1,), bytecode.machine
    operands = [
        _view(inputs[str(number)], each.view) if each.view else each.scalar(literals, machine)
        for number, each in enumerate(bytecode.operands)
    ]
    target = None if bytecode.is_summed else _view(out, bytecode.target)
    boxes = Boxes(shape, CHUNK_ELEMENTS)

    def work(number: int) -> Any:
        box = boxes[number]
        chunks = [_converted(each[box], machine) if each.ndim else each for each in operands]
        results = _evaluate(bytecode, chunks)
        if target is not None:
            target[box] = _converted(results, target.dtype)
            return None
        lengths = [len(range(size)[part]) for size, part in zip(shape, box, strict=True)]
        return _converted(np.broadcast_to(results, lengths), out.dtype).sum()

    if bytecode.is_summed:
        out[:] = 0
    for first in range(0, len(boxes), BOXES_AT_ONCE):
        numbers = range(first, min(first + BOXES_AT_ONCE, len(boxes)))
        sums = parallel_map(work, numbers, len(numbers) * boxes.size)
        if bytecode.is_summed:
            out[first // BOXES_AT_ONCE % len(out)] += np.sum(sums)


def workspace(bytecode: Bytecode, **tensors: Array) -> int:
    """Each operand may be converted to a chunk of its own. The stack and one op need the rest."""
    chunks = sum(each.view is not None for each in bytecode.operands) + 12
    elements = elements_in_hand(math.prod(bytecode.target.shape), CHUNK_ELEMENTS)
    ops = [ELEMENTWISE[each.op] for each in bytecode.code if each.op in ELEMENTWISE]
    is_special = any(each.work >= SPECIAL_WORK and not each.is_common for each in ops)
    return elements * (chunks * bytecode.machine.itemsize + is_special * SPECIAL_CHUNKS * 8)


def _evaluate(bytecode: Bytecode, operands: list[Array]) -> Array:
    stack: list[Array] = []
    for op, operand, is_swapped, dtype in bytecode.code:
        if op == "load":
            stack.append(operands[operand])
            continue
        if work_of(op) >= HEAVY_WORK:
            checkpoint()
        count = ELEMENTWISE[op].arity if takes_stack(op) else 1
        arguments = [stack.pop() for _ in range(count)][::-1]
        if operand != NOTHING:
            arguments.append(stack.pop() if operand == STACK else operands[operand])
        result = _FUNCTIONS[op](*arguments[:: -1 if is_swapped else 1])
        stack.append(_converted(_converted(np.asarray(result), dtype), bytecode.machine))
    return stack[0]


def _view(buffer: Array, view: StridedView) -> Array:
    strides = [stride * buffer.itemsize for stride in view.strides] or [0]
    # As bytes, since the buffer protocol does not know bfloat16.
    memory, start = buffer.reshape(-1).view(np.uint8), view.start * buffer.itemsize
    return np.ndarray(view.shape or (1,), buffer.dtype, memory, start, strides)


def _converted(array: Array, dtype: DType) -> Array:
    return (array if dtype.kind == "c" else array.real).astype(dtype, copy=False)
