"""Launches set_value's kernels."""

from gradserve_kernels.cuda.reduce import rule_options, summarise
from gradserve_kernels.cuda.runtime import aligned, clear, copy, limits, start
from gradserve_kernels.job import Array
from gradserve_kernels.ops.set_value import Assignment
from gradserve_kernels.ops.set_value.plan import plan_clearing, plan_gathering

NO_OPTIONS = rule_options()


def run(
    assignment: Assignment, out_grad: Array, x_grad: Array = None, value_grad: Array = None
) -> None:
    if not all(assignment.window):
        if x_grad is not None:
            copy(x_grad, out_grad)
        if value_grad is not None:
            clear(value_grad)
        return
    if x_grad is not None:
        clearing = plan_clearing(assignment, x_grad.itemsize, aligned(out_grad, x_grad))
        start(clearing.launch, out_grad, x_grad, clearing.grid, clearing.window)
    if value_grad is not None:
        plan = plan_gathering(assignment, out_grad.dtype, aligned(out_grad, value_grad), limits())
        window = out_grad.data.ptr + plan.start * out_grad.itemsize
        source = summarise(plan.cut, window, NO_OPTIONS) if plan.cut else window
        start(plan.launch, source, value_grad, plan.geometry)
