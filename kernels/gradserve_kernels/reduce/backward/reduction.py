"""Describes a reduction whose gradient is wanted, and checks its axes and shapes."""

import math
from collections.abc import Sequence
from typing import NamedTuple

from gradserve_core.checks import Axes, check_dtypes, check_result_shape
from gradserve_core.dtypes import DType, Shape, Tensor, TensorType
from gradserve_kernels.runtime.job import Job


class Rule(NamedTuple):
    """Selects a rule and its options.

    `name` is a rule in both rules.cuh and rules.py, except for those that do not read x: "Total"
    and "Mean" are only in rules.cuh, and "Zero" is in neither.
    """

    name: str
    order: float = 0
    epsilon: float = 0
    split_ties: bool = True

    @property
    def reads_x(self) -> bool:
        return self.name not in ("Total", "Mean", "Zero")


class Reduction(NamedTuple):
    rule: Rule
    shape: Shape
    axes: tuple[int, ...]

    @property
    def length(self) -> int:
        return math.prod(self.shape[axis] for axis in self.axes)


def reduction_job(
    rule: Rule,
    dtypes: Sequence[DType],
    shape: Shape,
    x: Tensor | None,
    out_grad: Tensor,
    out: Tensor | None,
    which: Axes,
) -> Job:
    dtype = check_dtypes(x, out_grad, dtypes)
    axes, full = which.check(len(shape)), shape or (1,)
    dropped = tuple(size for axis, size in enumerate(full) if axis not in axes)
    kept = tuple(1 if axis in axes else size for axis, size in enumerate(full))
    check_result_shape("out_grad", out_grad, dropped, kept)
    check_result_shape("out", out, dropped, kept)
    inputs = {"out_grad": out_grad} | ({"x": x} if rule.reads_x else {})
    family = __name__.removesuffix(".reduction")
    return Job(family, Reduction(rule, full, axes), inputs, {"x_grad": TensorType(shape, dtype)})
