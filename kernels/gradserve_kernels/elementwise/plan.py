"""Writes bytecode as kernel.cu's `Bytecode`."""

import math
import struct
from collections.abc import Iterator, Sequence
from functools import lru_cache
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from gradserve_core.dtypes import (
    ALL_DTYPES,
    BFLOAT16,
    DTYPES,
    FLOATS,
    INT8,
    MASK,
    MAX_RANK,
    NAMES,
    OTHER_INTEGERS,
    UINT64,
    DType,
    Shape,
)
from gradserve_core.primitives.elementwise_rules import ELEMENTWISE
from gradserve_kernels import elementwise
from gradserve_kernels.elementwise import Bytecode, Operand, machine_for, partial_sums
from gradserve_kernels.elementwise.opcodes import OPCODES, PRELUDE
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
MOST_WORDS = 2 * elementwise.MOST_INSTRUCTIONS
CONSTANT, LITERAL, SINGLE, PACKETS, REPEATED, SCATTERED, SUMMED = range(7)
_TYPES = {dtype: number for number, dtype in enumerate(ALL_DTYPES)}
_COMMON_DTYPES = {*DTYPES, MASK, INT8}
_ROUNDINGS = {
    dtype: f"ROUND_{NAMES[dtype].upper()}" for dtype in (FLOATS[0], BFLOAT16, *OTHER_INTEGERS)
}
_OPERAND_FIELDS = 4 + MAX_RANK


class Plan(NamedTuple):
    """`launch` is started once for each slice, and `firsts` has the slices' first elements."""

    launch: Launch
    fields: NDArray[Any]
    warps: int
    firsts: range


def plan(bytecode: Bytecode) -> Plan:
    """For aligned buffers, and bytecode that has elements."""
    shape, target = bytecode.target.shape, Operand(bytecode.dtype, bytecode.target)
    operands = [target, *bytecode.operands]
    axes = _merged(shape, [each.view.strides if each.view else None for each in operands])
    sizes = [size for size, _ in axes]
    words = bytes(byte for word in _words(bytecode) for byte in word)
    fields = [math.prod(shape), len(axes), len(words) // 4]
    fields += _padded([n for size in sizes for n in divisor(size)], 3 * MAX_RANK)
    described = [
        _operand(operand, sizes, [strides[number] for _, strides in axes], bytecode.machine)
        for number, operand in enumerate(operands)
    ]
    if bytecode.is_summed:
        described[0][0] = SUMMED | _TYPES[bytecode.dtype] << 32
    most = (1 + elementwise.MOST_OPERANDS) * _OPERAND_FIELDS
    fields += _padded([field for each in described for field in each], most)
    fields += np.frombuffer(words.ljust(4 * MOST_WORDS, b"\0"), np.int64).tolist()
    size, step = fields[0], _slice_elements(bytecode, described, len(axes))
    warps = ceil_div(min(size, step), elementwise.WARP_ELEMENTS)
    warps = partial_sums(size) if bytecode.is_summed else warps
    grid = (ceil_div(warps * WARP, FLAT_THREADS),)
    launch = Launch(_kernel(bytecode.machine, not _is_common(bytecode)), grid, (FLAT_THREADS,))
    return Plan(launch, int64_struct(*fields), warps, range(0, size, step))


def _slice_elements(bytecode: Bytecode, operands: list[list[int]], rank: int) -> int:
    """Unlike `Bytecode.work`, this must not be hopeful, so it counts the kernel's slow paths."""
    one_by_one = sum(each[0] & 0xFF in (REPEATED, SCATTERED) for each in operands)
    work = 4 + sum(elementwise.work_of(instruction.op) for instruction in bytecode.code)
    work += 2 * (rank + 2) * one_by_one
    work *= {"f": bytecode.machine.itemsize // 4, "c": 16}.get(bytecode.machine.kind, 2)
    return round_up(SLICE_WORK // work, elementwise.WARP_ELEMENTS)


def kernels_for(dtype: DType) -> Iterator[Kernel]:
    machine = machine_for(dtype)
    yield _kernel(machine, True)
    if machine != UINT64:
        yield _kernel(machine, False)
    if machine.kind == "i":
        yield _kernel(UINT64, True)


def _kernel(machine: DType, is_complete: bool) -> Kernel:
    return Kernel(SOURCE, f"run_bytecode<{NAMES[machine]}, {str(is_complete).lower()}>", PRELUDE)


def _is_common(bytecode: Bytecode) -> bool:
    """Whether the smaller kernel has all of its ops and dtypes."""
    dtypes = {bytecode.machine, bytecode.dtype, *(each.dtype for each in bytecode.code)}
    dtypes |= {each.dtype for each in bytecode.operands}
    primitives = [ELEMENTWISE[each.op] for each in bytecode.code if each.op in ELEMENTWISE]
    return dtypes <= _COMMON_DTYPES and all(each.is_common for each in primitives)


def literal_bits(number: float, dtype: DType, machine: DType) -> int:
    """What goes in place of a literal's address. A literal is real, so one int64 holds it."""
    # 0.0 and -0.0 are equal as keys, so zeros are not looked up.
    return (_known_bits if number else _known_bits.__wrapped__)(number, dtype, machine)


@lru_cache(maxsize=4096, typed=True)
def _known_bits(number: float, dtype: DType, machine: DType) -> int:
    return _scalar_bits(Operand(dtype, None, number), machine)[0]


def _scalar_bits(operand: Operand, machine: DType) -> list[int]:
    """An operand that is one number, as the two int64s that hold it in the machine's dtype."""
    with np.errstate(over="ignore"):
        exact = operand.scalar((), machine).tobytes()
    return list(struct.unpack("<2q", exact.ljust(16, b"\0")))


def _words(bytecode: Bytecode) -> Iterator[tuple[int, int, int, int]]:
    """Each is kernel.cu's `Word`. The machine holds the top of the stack in registers."""
    top = -1
    for op, operand, is_swapped, dtype in bytecode.code:
        if op == "load":
            if top >= 0:
                yield OPCODES["PUSH", False], top, 0, 0
            top += 1
            yield OPCODES[op, False], operand, 0, 0
            continue
        if elementwise.takes_stack(op):
            top -= (arity := ELEMENTWISE[op].arity) - 1
            yield OPCODES[op, False], top, 1, arity
        elif op != "copy":
            top -= (is_on_stack := operand == elementwise.STACK)
            opcode = OPCODES[op, is_swapped and not ELEMENTWISE[op].commutes]
            yield opcode, top if is_on_stack else operand, is_on_stack, 0
        # To the step's own dtype, so that fusing steps changes no result.
        if dtype not in (MASK, np.float64, bytecode.machine):
            yield OPCODES[_ROUNDINGS.get(dtype, "ROUND_32"), False], 0, 0, 0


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
    if operand.view is None:
        if operand.slot is not None:
            return _padded([LITERAL], _OPERAND_FIELDS)
        return _padded([CONSTANT, 0, *_scalar_bits(operand, machine)], _OPERAND_FIELDS)
    start, (inner, *outer) = operand.view.start, strides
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
