"""Works out a step's shape and dtype, by running the function that the server will run."""

from collections.abc import Mapping
from functools import lru_cache
from typing import Any

import msgspec

from gradserve_core.dtypes import Shape, TensorType
from gradserve_core.ir import Value, building
from gradserve_core.options import pack_options
from gradserve_core.steps import STEPS
from gradserve_core.steps.operands import Number, literal_class


def result_types(
    op: str, operands: Mapping[str, Any], options: Mapping[str, Any]
) -> list[TensorType]:
    """An operand is a number, anything with a shape and a dtype, or a list of the latter."""
    if op in ("slice", "set_value"):
        options = _at_the_origin(operands["x"].shape, options)
    packed = pack_options(options) if options else b"\x80"
    key = (op, packed, *operands, *[_key(op, each) for each in operands.values()])
    if not (found := _entry(key)):
        with building():
            given = {name: _value(each) for name, each in operands.items()}
            results = STEPS[op](**given, **msgspec.msgpack.decode(packed))
        listed = [results] if isinstance(results, Value) else results
        found[:] = [TensorType(each.shape, each.dtype) for each in listed]
    return found


def _at_the_origin(shape: Shape, lists: Mapping[str, Any]) -> dict[str, Any]:
    """A slice of the same size, so that a loop's slices share one entry of the cache."""
    bounds = zip(lists["axes"], lists["starts"], lists["ends"], lists.get("steps", ()), strict=True)
    ends = [len(range(shape[axis])[start:end:step]) for axis, start, end, step in bounds]
    return {**lists, "starts": [0] * len(ends), "ends": ends, "steps": None}


@lru_cache(maxsize=4096)
def _entry(key: object) -> list[TensorType]:
    """The cache's list for a kind of step. It is empty until a step of that kind has passed."""
    return []


def _key(op: str, operand: Any) -> object:
    if type(operand) is list:
        return tuple((each.shape, each.dtype) for each in operand)
    if type(operand) in (bool, int, float):
        return literal_class(op, operand) or repr(operand)
    return operand.shape, operand.dtype


def _value(operand: Any) -> Any:
    if type(operand) is list:
        return list(map(_value, operand))
    return (
        Number(operand) if isinstance(operand, int | float) else Value(operand.shape, operand.dtype)
    )
