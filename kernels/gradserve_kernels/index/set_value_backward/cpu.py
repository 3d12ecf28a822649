"""Computes set_value's gradients on the CPU."""

import numpy as np

from gradserve_kernels.index.set_value_backward import Assignment
from gradserve_kernels.reduce.forward import Fold
from gradserve_kernels.reduce.forward import cpu as reduce_cpu
from gradserve_kernels.runtime.cpu.chunks import fill
from gradserve_kernels.runtime.job import Array


def run(
    assignment: Assignment, out_grad: Array, x_grad: Array = None, value_grad: Array = None
) -> None:
    out_grad, zero = out_grad.reshape(assignment.shape), np.zeros((), out_grad.dtype)
    index = tuple(slice(r.start, None if r.stop < 0 else r.stop, r.step) for r in assignment.window)
    if x_grad is not None and x_grad.size:
        x_grad = x_grad.reshape(assignment.shape)
        fill(x_grad, out_grad)
        fill(x_grad[index], zero)
    if value_grad is not None and value_grad.size:
        window = out_grad[index]
        if window.size == 0:
            fill(value_grad, zero)
        elif window.size == value_grad.size:
            fill(value_grad.reshape(window.shape), window)
        else:
            reduce_cpu.run(Fold("SumFold", window.shape, assignment.summed), window, value_grad)


def workspace(
    assignment: Assignment, out_grad: Array, x_grad: Array = None, value_grad: Array = None
) -> int:
    if value_grad is None or not assignment.summed:
        return 0
    summing = Fold("SumFold", tuple(map(len, assignment.window)), assignment.summed)
    return reduce_cpu.workspace(summing, out_grad, value_grad)
