"""Writes a program as kernel.cu's `Program`."""

import math
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from gradserve_core.dtypes import DTYPES, MASK, MAX_RANK, NAMES, DType, Shape
from gradserve_kernels import elementwise as pointwise
from gradserve_kernels.elementwise import Operand, Program, machine_for, partial_sums
from gradserve_kernels.runtime.cuda.grid import FLAT_THREADS, divisor
from gradserve_kernels.runtime.cuda.launch import (
    SLICE_WORK,
    WARP,
    Kernel,
    Launch,
    int64_struct,
    round_up,
)
from gradserve_kernels.runtime.lanes import ceil_div, strides_of

SOURCE = Path(__file__).with_name("kernel.cu")
PACKET = 4
MOST_WORDS = 2 * pointwise.MOST_INSTRUCTIONS
CONSTANT, SINGLE, PACKETS, REPEATED, SCATTERED, SUMMED = range(6)
# In the order of kernel.cu's `Op`.
_OPS = (
    *("push", "float16", "bfloat16", "32 bits", "negative", "conjugate", "abs", "sign", "exp"),
    *("expm1", "log", "log1p", "sqrt", "tanh", "sigmoid", "load", "add", "subtract", "multiply"),
    *("divide", "power", "maximum", "minimum", "equal", "not_equal", "less", "less_equal", "keep"),
    "drop",
)
_COMMUTING = ("add", "multiply", "equal", "not_equal", "maximum", "minimum")
_TYPES = {dtype: number for number, dtype in enumerate((*DTYPES, MASK))}
_OPERAND_FIELDS = 4 + MAX_RANK


class Plan(NamedTuple):
    """`launch` is started once for each slice, and `firsts` has the slices' first elements."""

    launch: Launch
    fields: NDArray[Any]
    warps: int
    firsts: range


def plan(program: Program) -> Plan:
    """For aligned buffers, and a program that has elements."""
    shape, target = program.target.shape, Operand(program.dtype, program.target)
    operands = [target, *program.operands]
    axes = _merged(shape, [each.window.strides if each.window else None for each in operands])
    sizes = [size for size, _ in axes]
    words = bytes(byte for word in _words(program) for byte in word)
    fields = [math.prod(shape), len(axes), len(words) // 4]
    fields += _padded([n for size in sizes for n in divisor(size)], 3 * MAX_RANK)
    described = [
        _operand(operand, sizes, [strides[number] for _, strides in axes], program.machine)
        for number, operand in enumerate(operands)
    ]
    if program.is_summed:
        described[0][0] = SUMMED | _TYPES[program.dtype] << 32
    most = (1 + pointwise.MOST_OPERANDS) * _OPERAND_FIELDS
    fields += _padded([field for each in described for field in each], most)
    fields += np.frombuffer(words.ljust(4 * MOST_WORDS, b"\0"), np.int64).tolist()
    size, step = fields[0], _slice_elements(program, described, len(axes))
    warps = ceil_div(min(size, step), pointwise.WARP_ELEMENTS)
    warps = partial_sums(size) if program.is_summed else warps
    grid = (ceil_div(warps * WARP, FLAT_THREADS),)
    launch = Launch(next(kernels_for(program.machine)), grid, (FLAT_THREADS,))
    return Plan(launch, int64_struct(*fields), warps, range(0, size, step))


def _slice_elements(program: Program, operands: list[list[int]], rank: int) -> int:
    """Unlike `Program.work`, this must not be too hopeful, so it counts the kernel's slow paths."""
    one_by_one = sum(each[0] & 0xFF in (REPEATED, SCATTERED) for each in operands)
    powers = sum(instruction.op == "power" for instruction in program.code)
    work = program.work_per_element + 2 * (rank + 2) * one_by_one + 16 * powers
    work *= {"f": program.machine.itemsize // 4, "i": 2, "c": 16}[program.machine.kind]
    return round_up(SLICE_WORK // work, pointwise.WARP_ELEMENTS)


def kernels_for(dtype: DType) -> Iterator[Kernel]:
    yield Kernel(SOURCE, f"run_program<{NAMES[machine_for(dtype)]}>")


def _words(program: Program) -> Iterator[tuple[int, int, bool, bool]]:
    depth = -1
    for op, operand, is_swapped, dtype in program.code:
        if op == "load":
            if depth >= 0:
                yield _OPS.index("push"), depth, False, False
            depth += 1
        is_on_stack = operand == pointwise.STACK
        depth -= is_on_stack
        if op != "copy":
            at = depth if is_on_stack else operand
            yield _OPS.index(op), at, is_on_stack, is_swapped and op not in _COMMUTING
        # To the step's own dtype, so that fusing steps changes no result.
        if op != "load" and dtype not in (MASK, np.float64, program.machine):
            yield _OPS.index(NAMES[dtype] if dtype.itemsize == 2 else "32 bits"), 0, False, False


def _merged(shape: Shape, windows: Sequence[Shape | None]) -> list[tuple[int, list[int]]]:
    """The fewest axes, innermost first, each with its size and every window's stride."""
    axes: list[tuple[int, list[int]]] = []
    for axis in reversed(range(len(shape))):
        strides = [window[axis] if window else 0 for window in windows]
        if axes and strides == [axes[-1][0] * stride for stride in axes[-1][1]]:
            axes[-1] = (axes[-1][0] * shape[axis], axes[-1][1])
        elif shape[axis] > 1:
            axes.append((shape[axis], strides))
    return axes or [(1, [0] * len(windows))]


def _operand(operand: Operand, sizes: list[int], strides: list[int], machine: DType) -> list[int]:
    if operand.window is None:
        constant = np.array(operand.value, operand.dtype)
        exact = (constant if machine.kind == "c" else constant.real).astype(machine).tobytes()
        bits = np.frombuffer(exact.ljust(16, b"\0"), np.int64).tolist()
        return _padded([CONSTANT, 0, *bits], _OPERAND_FIELDS)
    start, (inner, *outer) = operand.window.start, strides
    # A packet may straddle two rows of a window that does not tell them apart.
    is_in_one_row = sizes[0] % PACKET == 0 or not outer
    is_dense = strides == strides_of(sizes[::-1])[::-1]
    access = SCATTERED
    if not any(strides):
        access = SINGLE
    elif inner == 0 and is_in_one_row:
        access = REPEATED
    elif start % PACKET == 0 and (
        is_dense or (inner == 1 and is_in_one_row and not any(n % PACKET for n in outer))
    ):
        access = PACKETS
    return _padded([access | _TYPES[operand.dtype] << 32, start, 0, 0, *strides], _OPERAND_FIELDS)


def _padded(fields: list[int], length: int) -> list[int]:
    return fields + [0] * (length - len(fields))
