"""Prepares a call's arguments for its rule: a list that holds traced values becomes one array."""

from typing import Any

import numpy as np

from gradserve.tracing.steps import lift, rule_for, step
from gradserve.tracing.values import Symbolic, Traced

# The first argument of these is a sequence of arrays, which need not have one shape or dtype.
_JOINING: set[object] = {np.concatenate, np.stack, np.hstack, np.vstack, np.dstack}
_JOINING |= {np.column_stack, np.linalg.multi_dot, np.lexsort, np.ravel_multi_index}
# Any list among the arguments of these is such a sequence.
_CHOOSING: set[object] = {np.select, np.choose, np.piecewise}


def holds_symbolic(value: Any) -> bool:
    if isinstance(value, list | tuple):
        return any(holds_symbolic(each) for each in value if type(each) not in (float, int))
    return isinstance(value, Symbolic)


@rule_for("arguments")
def _prepared(key: object, title: str, arguments: Any, options: dict[str, Any]) -> Any:
    if key is np.block:
        return arguments, options
    # A tuple that is an index has an entry for each axis.
    has_index = key in ("getitem", "setitem") or (type(key) is tuple and key[1] == "at")

    def prepared(value: Any, place: int | None) -> Any:
        if not (isinstance(value, list | tuple) and holds_symbolic(value)):
            return value
        is_index = has_index and place == 1 and isinstance(value, tuple)
        if not (is_index or key in _CHOOSING or (key in _JOINING and not place)):
            try:
                return assembled(value)
            except _RaggedError:
                pass
        items = [prepared(each, -1) for each in value]
        return tuple(items) if isinstance(value, tuple) else items

    given = [prepared(each, place) for place, each in enumerate(arguments)]
    return given, {name: prepared(each, None) for name, each in options.items()}


class _RaggedError(ValueError):
    pass


def assembled(value: Any) -> Traced:
    """What np.array makes of nested lists. In those, a Python number is not weak."""
    if not (isinstance(value, list | tuple) and holds_symbolic(value)):
        return lift(value)
    parts = [assembled(each) for each in value]
    if len(shapes := {each.shape for each in parts}) > 1:
        raise _RaggedError(f"an array cannot be made of parts of shapes {sorted(shapes)}")
    return stacked(parts, 0)


def stacked(parts: list[Traced], axis: int) -> Traced:
    result = step("stack", {"x": parts}, axis=axis)
    result.is_contiguous = len(result.shape) < 3 and not axis
    return result
