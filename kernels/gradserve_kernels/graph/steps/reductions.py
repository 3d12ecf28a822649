"""Reductions and norms as steps. All but sum and mean go back through their op's own kernels."""

import math
from collections.abc import Callable, Sequence
from typing import Any, Literal, TypeAlias

from gradserve_core.checks import check_flag, check_number
from gradserve_core.dtypes import promote
from gradserve_core.errors import InvalidArgumentError
from gradserve_core.gradients import AxisOption, Ties
from gradserve_kernels.graph.nodes import Node, apply, broadcast, call, cast, full, reshape, where
from gradserve_kernels.graph.steps.folds import greatest, kept_shape, least, product, total
from gradserve_kernels.graph.steps.rules import (
    Pullback,
    Result,
    check_real,
    promoted,
    whole_as_int64,
    widened,
)
from gradserve_kernels.reduce import backward as reduce
from gradserve_kernels.reduce.backward.reduction import Axes

# Both keep the reduced axes, as ones.
Reducer: TypeAlias = Callable[[Node, Sequence[int]], tuple[Node, Pullback]]
_CHECKS = {op.name: op.check for op in reduce.OPS}


def _reduced(x: Node, reducer: Reducer, which: Axes, keepdims: object) -> Result:
    axes = which.check(len(x.shape))
    kept, pull = reducer(x, axes)
    shape = tuple(size for axis, size in enumerate(x.shape) if axis not in axes)
    if check_flag("keepdims", keepdims) or which.keepdim:
        shape = kept.shape
    return Result(reshape(kept, shape), {"x": lambda g: pull(reshape(g, kept.shape))})


def _plain(reducer: Reducer) -> Callable[..., Result]:
    def step(
        x: Node,
        axis: AxisOption = None,
        reduce_all: bool = False,
        keepdim: bool = False,
        keepdims: bool = False,
    ) -> Result:
        return _reduced(x, reducer, Axes(axis, reduce_all, keepdim), keepdims)

    return step


def _by_op(op: str, x: Node, axes: Sequence[int], **options: Any) -> Pullback:
    """The op checks its options now, whether or not its gradient is asked for."""

    def job(x: Node, g: Node) -> Any:
        return _CHECKS[op](x, g, axis=list(axes), **options)

    dtype = promote(x.dtype, 1.0)
    job(full(x.shape, dtype, 0), full(kept_shape(x.shape, axes), dtype, 0))
    return lambda g: call(job(x, g))


def _sum(x: Node, axes: Sequence[int]) -> tuple[Node, Pullback]:
    # A broadcast, unlike the op's kernel, fuses with the steps that come before.
    return total(whole_as_int64(x), axes), lambda g: broadcast(g, x.shape)


def _mean(x: Node, axes: Sequence[int]) -> tuple[Node, Pullback]:
    (x,) = promoted(x, floating=True)
    count = math.prod(size for axis, size in enumerate(x.shape) if axis in axes)
    value = cast(total(widened(x), axes) / count, x.dtype)
    return value, lambda g: broadcast(cast(widened(g) / count, x.dtype), x.shape)


def _prod(x: Node, axes: Sequence[int]) -> tuple[Node, Pullback]:
    return product(whole_as_int64(x), axes), _by_op("prod", x, axes)


def _extreme(op: str, fold: Callable[[Node, Sequence[int]], Node]) -> Callable[..., Result]:
    def step(
        x: Node,
        axis: AxisOption = None,
        reduce_all: bool = False,
        keepdim: bool = False,
        keepdims: bool = False,
        ties: Ties = "split",
    ) -> Result:
        def reducer(x: Node, axes: Sequence[int]) -> tuple[Node, Pullback]:
            if any(size == 0 for axis, size in enumerate(x.shape) if axis in axes):
                raise InvalidArgumentError(f"an empty lane has no {op}imum", "axis")
            return fold(x, axes), _by_op(op, x, axes, ties=ties)

        check_real(x)
        return _reduced(x, reducer, Axes(axis, reduce_all, keepdim), keepdims)

    return step


def _finite_greatest(x: Node, axes: Sequence[int]) -> Node:
    """What to subtract before exp, so that it does not overflow."""
    largest = greatest(x, axes)
    return where(apply("less", apply("abs", largest), math.inf), largest, 0)


def _logsumexp(x: Node, axes: Sequence[int]) -> tuple[Node, Pullback]:
    check_real(x)
    (x,) = promoted(x, floating=True)
    shift = _finite_greatest(wide := widened(x), axes)
    value = apply("log", total(apply("exp", wide - shift), axes)) + shift
    return cast(value, x.dtype), _by_op("logsumexp", x, axes)


def _norm(x: Node, axes: Sequence[int], order: float) -> Node:
    sizes = apply("abs", widened(x))
    if order in (0, 1):
        return total(sizes if order else cast(apply("not_equal", sizes, 0), sizes.dtype), axes)
    unit = apply("maximum", greatest(sizes, axes), 0) if order > 0 else least(sizes, axes)
    if math.isinf(order):
        return unit
    # In units of the element that counts most, no power overflows.
    unit = where(apply("less", 0, unit) * apply("less", unit, math.inf), unit, 1)
    if order == 2:
        return apply("sqrt", total((ratio := sizes / unit) * ratio, axes)) * unit
    return apply("power", total(apply("power", sizes / unit, order), axes), 1 / order) * unit


def p_norm(
    x: Node,
    porder: float | Literal["Infinity", "-Infinity"] = 2.0,
    axis: AxisOption = -1,
    asvector: bool = False,
    keepdim: bool = False,
    keepdims: bool = False,
    epsilon: float = 0.0,
    ties: Ties = "split",
) -> Result:
    def reducer(x: Node, axes: Sequence[int]) -> tuple[Node, Pullback]:
        pull = _by_op("p_norm", x, axes, porder=porder, epsilon=epsilon, ties=ties)
        return cast(_norm(x, axes, check_number("porder", porder)), x.dtype), pull

    check_real(x)
    which = Axes(axis, check_flag("asvector", asvector), keepdim)
    return _reduced(promoted(x, floating=True)[0], reducer, which, keepdims)


def _frobenius_norm(x: Node, axes: Sequence[int]) -> tuple[Node, Pullback]:
    check_real(x)
    (x,) = promoted(x, floating=True)
    return cast(_norm(x, axes, 2), x.dtype), _by_op("frobenius_norm", x, axes)


STEPS: dict[str, Callable[..., Result]] = {
    "sum": _plain(_sum),
    "mean": _plain(_mean),
    "prod": _plain(_prod),
    **dict.fromkeys(["max", "amax"], _extreme("max", greatest)),
    **dict.fromkeys(["min", "amin"], _extreme("min", least)),
    "logsumexp": _plain(_logsumexp),
    "frobenius_norm": _plain(_frobenius_norm),
    "p_norm": p_norm,
}
