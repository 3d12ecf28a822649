"""NumPy's indexing, for reading and for writing, as steps."""

from typing import Any

import numpy as np

from gradserve.tracing.steps import lift, operand, rule_for, stand_in, step
from gradserve.tracing.values import Traced, View
from gradserve_core.dtypes import Shape
from gradserve_core.errors import InvalidArgumentError, TraceError
from gradserve_core.indexing import index_lists


def _lists(index: object, shape: Shape) -> dict[str, list[int]]:
    try:
        lists = index_lists(index, shape)
    except InvalidArgumentError as error:
        if "index array" not in error.detail:
            raise IndexError(error.detail) from None
        raise TraceError(f"{error.detail}; for a mask, use np.where") from None
    return {
        key: items for key, items in lists.items() if items or key in ("axes", "starts", "ends")
    }


@rule_for("getitem")
def _get_item(x: Any, index: Any) -> Traced:
    x = lift(x)
    lists, like = _lists(index, x.shape), stand_in(x)[index]

    def read(x: Traced) -> Traced:
        return step("slice", {"x": x}, **lists)

    def write(x: Traced, new: Traced) -> Traced:
        return step("set_value", {"x": x, "value": new}, **lists)

    result = read(x).as_array(isinstance(like, np.ndarray))
    # NumPy copies if the index holds a 0-d array.
    return result if like.flags.owndata else result.viewing(View(x, read, write))


@rule_for("setitem")
def set_value(x: Any, index: Any, value: Any) -> Traced:
    x = lift(x)
    value, lists = operand(value, x.dtype), _lists(index, x.shape)
    return step("set_value", {"x": x, "value": value}, **lists).as_array()
