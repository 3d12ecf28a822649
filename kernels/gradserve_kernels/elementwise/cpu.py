"""Runs a program with NumPy, on chunks that stay in the cache."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.lib.stride_tricks import as_strided

from gradserve_core.dtypes import DType
from gradserve_kernels.elementwise import NOTHING, STACK, Program, StridedView
from gradserve_kernels.runtime.cpu.chunks import Boxes
from gradserve_kernels.runtime.cpu.threads import elements_in_hand, parallel_map
from gradserve_kernels.runtime.job import Array

CHUNK_ELEMENTS = 1 << 16
# The boxes' sums are Python objects until they are added, so only this many are kept at once.
BOXES_AT_ONCE = 1024


def run(program: Program, out: Array, **inputs: Array) -> None:
    shape, machine = program.target.shape or (1,), program.machine
    operands = [
        _view(inputs[str(number)], window)
        if window
        else _converted(np.array(value, dtype), machine)
        for number, (dtype, window, value) in enumerate(program.operands)
    ]
    target = None if program.is_summed else _view(out, program.target)
    boxes = Boxes(shape, CHUNK_ELEMENTS)

    def work(number: int) -> Any:
        box = boxes[number]
        chunks = [_converted(each[box], machine) if each.ndim else each for each in operands]
        results = _evaluate(program, chunks)
        if target is not None:
            target[box] = _converted(results, target.dtype)
            return None
        lengths = [len(range(size)[part]) for size, part in zip(shape, box, strict=True)]
        return _converted(np.broadcast_to(results, lengths), out.dtype).sum()

    if program.is_summed:
        out[:] = 0
    for first in range(0, len(boxes), BOXES_AT_ONCE):
        numbers = range(first, min(first + BOXES_AT_ONCE, len(boxes)))
        sums = parallel_map(work, numbers, len(numbers) * boxes.size)
        if program.is_summed:
            out[first // BOXES_AT_ONCE % len(out)] += np.sum(sums)


def workspace(program: Program, **tensors: Array) -> int:
    """Each operand may be converted to a chunk of its own. The stack and one op need the rest."""
    chunks = sum(each.window is not None for each in program.operands) + 8
    elements = elements_in_hand(math.prod(program.target.shape), CHUNK_ELEMENTS)
    return elements * chunks * program.machine.itemsize


def _evaluate(program: Program, operands: list[Array]) -> Array:
    stack: list[Array] = []
    for op, operand, is_swapped, dtype in program.code:
        if op == "load":
            stack.append(operands[operand])
            continue
        arguments = [stack.pop()]
        if operand != NOTHING:
            arguments.append(stack.pop() if operand == STACK else operands[operand])
        result = (_OWN.get(op) or getattr(np, op))(*arguments[:: -1 if is_swapped else 1])
        stack.append(_converted(_converted(np.asarray(result), dtype), program.machine))
    return stack[0]


def _view(buffer: Array, window: StridedView) -> Array:
    strides = [stride * buffer.itemsize for stride in window.strides] or [0]
    # As bits, since as_strided does not know bfloat16.
    first = buffer.reshape(-1)[window.start :].view(f"V{buffer.itemsize}")
    return as_strided(first, window.shape or (1,), strides).view(buffer.dtype)


def _converted(array: Array, dtype: DType) -> Array:
    return (array if dtype.kind == "c" else array.real).astype(dtype, copy=False)


def _sigmoid(x: Array) -> Array:
    is_low = x.real < 0
    small = np.exp(np.where(is_low, x, -x))
    return np.where(is_low, small, 1) / (1 + small)


def _power(x: Array, y: Array) -> Array:
    if x.dtype.kind != "i":
        return np.power(x, y)
    return np.where(y < 0, np.where(np.abs(x) == 1, x ** (y & 1), 0), x ** np.maximum(y, 0))


_OWN: dict[str, Callable[..., Array]] = {
    "copy": np.asarray,
    "sigmoid": _sigmoid,
    "power": _power,
    "keep": lambda x, mask: np.where(mask, x, 0),
    "drop": lambda x, mask: np.where(mask, 0, x),
}
