"""Steps that go by the order of real numbers. Of equals the first comes first, and NaN is last."""

from collections.abc import Callable

from gradserve_core.checks import check_axis, check_choice
from gradserve_core.errors import InvalidArgumentError
from gradserve_core.ir import Value
from gradserve_core.primitives.gather import gather_last
from gradserve_core.primitives.order import SEARCH, TOP_INDICES
from gradserve_core.primitives.shape import moveaxis, reshape
from gradserve_core.steps.lanes import mirrored, with_an_axis
from gradserve_core.steps.operands import check_real, order_key, promoted


def _rows(x: Value, axis: int) -> Value:
    check_real(x)
    return moveaxis(with_an_axis(x), check_axis("axis", axis, len(x.shape)), -1)


def _order(rows: Value) -> Value:
    return TOP_INDICES(order_key(rows), k=rows.shape[-1], largest=False)


def argsort(x: Value, axis: int = -1) -> Value:
    """The sort is stable, and puts NaN last."""
    return reshape(moveaxis(_order(_rows(x, axis)), -1, axis), x.shape)


def sort(x: Value, axis: int = -1) -> Value:
    """The sort is stable, and puts NaN last."""
    rows = _rows(x, axis)
    return reshape(moveaxis(gather_last(rows, _order(rows), True), -1, axis), x.shape)


def argmax(x: Value, axis: int) -> Value:
    """The position of the first NaN, or else of the first of the greatest. The axis is dropped."""
    if not (rows := _rows(x, axis)).shape[-1]:
        raise InvalidArgumentError(f"axis {axis} has no elements to choose from", "axis")
    return reshape(TOP_INDICES(order_key(rows), k=1, largest=True), rows.shape[:-1])


def argmin(x: Value, axis: int) -> Value:
    """The position of the first NaN, or else of the first of the least. The axis is dropped."""
    check_real(x)
    return argmax(mirrored(x), axis)


def searchsorted(x: Value, values: Value, side: str = "left") -> Value:
    """Where each value would go in the ascending vector x, on that side of its equals."""
    if len(x.shape) != 1:
        raise InvalidArgumentError(f"x must have one axis, not shape {list(x.shape)}", "x")
    table, sought = promoted(x, values)
    check_real(table)
    is_right = check_choice("side", side, ("left", "right")) == "right"
    rows = (reshape(order_key(each), (1, each.size)) for each in (table, sought))
    return reshape(SEARCH(*rows, is_right=is_right), values.shape)


STEPS: dict[str, Callable[..., Value]] = {
    step.__name__: step for step in (sort, argsort, argmax, argmin, searchsorted)
}
