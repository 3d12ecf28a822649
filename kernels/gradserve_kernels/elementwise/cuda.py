"""Launches bytecode, in slices if it is long."""

from collections.abc import Sequence
from weakref import WeakKeyDictionary

from gradserve_kernels.elementwise import MOST_OPERANDS, Bytecode
from gradserve_kernels.elementwise.plan import Plan, literal_bits, plan
from gradserve_kernels.runtime.cuda.launch import SLICE_WORK, int64_struct
from gradserve_kernels.runtime.cuda.runtime import pace, start
from gradserve_kernels.runtime.job import Array

# A plan lasts as long as its bytecode.
_plans: WeakKeyDictionary[Bytecode, Plan] = WeakKeyDictionary()


def run(bytecode: Bytecode, out: Array, literals: Sequence[float] = (), **inputs: Array) -> None:
    found = _plans.get(bytecode) or _plans.setdefault(bytecode, plan(bytecode))
    launch, fields, warps, firsts = found
    addresses = [0] * MOST_OPERANDS
    for number, array in inputs.items():
        addresses[int(number)] = array.data.ptr
    for at, slot, dtype in bytecode.literals:
        addresses[at] = literal_bits(literals[slot], dtype, bytecode.machine)
    buffers = int64_struct(out.data.ptr, *addresses)
    for first in firsts:
        if first:
            pace(SLICE_WORK)
        start(launch, fields, buffers, warps, first, min(first + firsts.step, firsts.stop))
