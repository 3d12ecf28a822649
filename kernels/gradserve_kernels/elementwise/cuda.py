"""Launches a program, in slices if it is long."""

from weakref import WeakKeyDictionary

from gradserve_kernels.elementwise import MOST_OPERANDS, Program
from gradserve_kernels.elementwise.plan import Plan, plan
from gradserve_kernels.runtime.cuda.launch import SLICE_WORK, int64_struct
from gradserve_kernels.runtime.cuda.runtime import pace, start
from gradserve_kernels.runtime.job import Array

# A plan lasts as long as the graph that its program belongs to.
_plans: WeakKeyDictionary[Program, Plan] = WeakKeyDictionary()


def run(program: Program, out: Array, **inputs: Array) -> None:
    launch, fields, warps, firsts = _plans.get(program) or _plans.setdefault(program, plan(program))
    addresses = [0] * MOST_OPERANDS
    for number, array in inputs.items():
        addresses[int(number)] = array.data.ptr
    buffers = int64_struct(out.data.ptr, *addresses)
    for first in firsts:
        if first:
            pace(SLICE_WORK)
        start(launch, fields, buffers, warps, first, min(first + firsts.step, firsts.stop))
