"""Launches set_value's kernels."""

from gradserve_kernels.index.set_value_backward import Assignment
from gradserve_kernels.index.set_value_backward.plan import plan_clearing, plan_gathering
from gradserve_kernels.reduce.forward import cuda as reduce_cuda
from gradserve_kernels.runtime.cuda.runtime import aligned, clear, copy, limits, start
from gradserve_kernels.runtime.job import Array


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
        is_aligned = aligned(out_grad, value_grad)
        first, plan = plan_gathering(assignment, out_grad.dtype, is_aligned, limits())
        reduce_cuda.launch(plan, out_grad.data.ptr + first * out_grad.itemsize, value_grad)
