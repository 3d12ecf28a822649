"""Defines the ops for the gradients of reductions and norms. Each is a rule on shared kernels."""

import math
from collections.abc import Callable, Sequence
from typing import Literal

from gradserve_core.checks import (
    Axes,
    check_epsilon,
    check_flag,
    check_number,
    check_ties,
    check_x_shape,
)
from gradserve_core.dtypes import COMPLEX, DTYPES, FLOATS, DType, Tensor
from gradserve_core.gradients import AxisOption, Ties
from gradserve_kernels.reduce.backward.reduction import Rule, reduction_job
from gradserve_kernels.runtime.job import Job, Op

_AXES = """

`axis` is an integer or a list; absent, null, [] or `reduce_all` means all axes. `out_grad` may come
with or without the reduced axes' ones, whatever `keepdim` says."""
_EXAMPLE = {"x": [[4, 0, 3], [2, 2, 1]], "out_grad": [1, 10], "axis": 1}


def _op(name: str, check: Callable[..., Job], dtypes: tuple[DType, ...], about: str) -> Op:
    check.__doc__ = f"The gradient of {about}{_AXES}"
    return Op(name, check, dtypes, _EXAMPLE)


def _of_shape(name: str, rule: str, dtypes: tuple[DType, ...]) -> Op:
    def check(
        out_grad: Tensor,
        x_shape: Sequence[int] | None = None,
        x: Tensor | None = None,
        axis: AxisOption = None,
        reduce_all: bool = False,
        keepdim: bool = False,
        out: Tensor | None = None,
    ) -> Job:
        shape, axes = check_x_shape(x_shape, x), Axes(axis, reduce_all, keepdim)
        return reduction_job(Rule(rule), dtypes, shape, x, out_grad, out, axes)

    return _op(name, check, dtypes, f"a {name}. It needs only `x_shape`, though `x` will do.")


def _of_values(name: str, rule: str, dtypes: tuple[DType, ...], about: str) -> Op:
    def check(
        x: Tensor,
        out_grad: Tensor,
        axis: AxisOption = None,
        reduce_all: bool = False,
        keepdim: bool = False,
        out: Tensor | None = None,
    ) -> Job:
        axes = Axes(axis, reduce_all, keepdim)
        return reduction_job(Rule(rule), dtypes, x.shape, x, out_grad, out, axes)

    return _op(name, check, dtypes, about)


def _extreme(name: str, direction: int) -> Op:
    def check(
        x: Tensor,
        out_grad: Tensor,
        axis: AxisOption = None,
        reduce_all: bool = False,
        keepdim: bool = False,
        ties: Ties = "split",
        out: Tensor | None = None,
    ) -> Job:
        rule, axes = Rule("Extreme", direction, 0, _splits(ties)), Axes(axis, reduce_all, keepdim)
        return reduction_job(rule, FLOATS, x.shape, x, out_grad, out, axes)

    about = f'a {name[-3:]}imum. Equal extremes share it, or with `ties` "full" each get all.'
    return _op(name, check, FLOATS, about)


def p_norm(
    x: Tensor,
    out_grad: Tensor,
    porder: float | Literal["Infinity", "-Infinity"] = 2.0,
    axis: AxisOption = -1,
    asvector: bool = False,
    keepdim: bool = False,
    epsilon: float = 0.0,
    ties: Ties = "split",
    out: Tensor | None = None,
) -> Job:
    """The gradient of a p-norm: `out_grad * sign(x) * (|x| / (norm + epsilon)) ** (porder - 1)`.

    `axis` is an integer or a list; null, [] or `asvector` means all axes. `ties` is for ±Infinity.
    """
    order, added = check_number("porder", porder), check_epsilon(epsilon)
    special = {0: "Zero", 1: "Norm1", 2: "Norm2", math.inf: "Extreme", -math.inf: "Extreme"}
    if order not in special:
        # Past these bounds no result changes, but a float32 would overflow on the way to it.
        order = math.copysign(min(max(abs(order), 1e-30), 1e30), order)
    rule = Rule(special.get(order, "Norm"), order, added, _splits(ties))
    axes = Axes(axis, check_flag("asvector", asvector), keepdim)
    return reduction_job(rule, FLOATS, x.shape, x, out_grad, out, axes)


def _splits(ties: object) -> bool:
    return check_ties(ties) == "split"


OPS = (
    _of_shape("sum", "Total", DTYPES),
    _of_shape("mean", "Mean", FLOATS + COMPLEX),
    _of_values("prod", "Prod", FLOATS + COMPLEX, "a product, zeros included."),
    _extreme("max", 1),
    _extreme("min", -1),
    _extreme("amax", 1),
    _extreme("amin", -1),
    _of_values("logsumexp", "LogSumExp", FLOATS, "`log(sum(exp(x)))`."),
    _of_values("frobenius_norm", "Norm2", FLOATS, "`sqrt(sum(x ** 2))`."),
    Op("p_norm", p_norm, FLOATS, _EXAMPLE | {"porder": 2}),
)
