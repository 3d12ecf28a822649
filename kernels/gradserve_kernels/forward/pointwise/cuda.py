"""Launches a program."""

from typing import Any
from weakref import WeakKeyDictionary

from gradserve_kernels.cuda.launch import int64_struct
from gradserve_kernels.cuda.runtime import start
from gradserve_kernels.forward.pointwise import MOST_OPERANDS, Program
from gradserve_kernels.forward.pointwise.plan import plan
from gradserve_kernels.job import Array

# A plan lasts as long as the graph that its program belongs to.
_plans: WeakKeyDictionary[Program, Any] = WeakKeyDictionary()


def run(program: Program, out: Array, **inputs: Array) -> None:
    launch, fields, warps = _plans.get(program) or _plans.setdefault(program, plan(program))
    addresses = [0] * MOST_OPERANDS
    for number, array in inputs.items():
        addresses[int(number)] = array.data.ptr
    start(launch, fields, int64_struct(out.data.ptr, *addresses), warps)
