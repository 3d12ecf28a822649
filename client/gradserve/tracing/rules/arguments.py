"""Prepares a call's arguments, so that its rule meets only plain arrays and stand-ins.

A list that holds traced values becomes one array, and a buffer becomes what it holds now.
"""

from typing import Any

import numpy as np

from gradserve.tracing import refusals
from gradserve.tracing.buffers import WRITING, Buffer, plain
from gradserve.tracing.labels import check_numbers
from gradserve.tracing.rules.adoption import Current
from gradserve.tracing.rules.assignment import writable
from gradserve.tracing.rules.creation import RaggedError, assembled, compacted
from gradserve.tracing.steps import rule_for
from gradserve.tracing.values import holds_symbolic
from gradserve.tracing.written import Written
from gradserve_core.errors import TraceError

# The first argument of these is a sequence of arrays, which need not have one shape or dtype.
_JOINING: set[object] = {np.concatenate, np.stack, np.hstack, np.vstack, np.dstack}
_JOINING |= {np.column_stack, np.linalg.multi_dot, np.lexsort, np.ravel_multi_index}
# Any list among the arguments of these is such a sequence.
_CHOOSING: set[object] = {np.select, np.choose, np.piecewise}
# These may give views of the arrays that they are given.
_VIEWING: set[object] = {np.atleast_1d, np.atleast_2d, np.atleast_3d, np.broadcast_arrays}


@rule_for("arguments")
def _prepared(key: object, title: str, arguments: Any, options: dict[str, Any]) -> Any:
    is_at = type(key) is tuple and key[1] == "at"
    # The rules of these treat all their arrays as data, never as indices or shapes.
    takes_data = isinstance(key, np.ufunc) or key in (np.where, np.append) or key in _JOINING

    def prepared(value: Any, place: int | None) -> Any:
        if type(value) is Written:
            return value.traced
        if type(value) is Buffer and (key in _VIEWING or (key, place) == ("getitem", 0)):
            return Current(value)
        if not isinstance(value, list | tuple):
            value = plain(value) if type(value) is Buffer else value
            if takes_data or key is np.dot:
                _check_data(title, value)
            return compacted(value) if takes_data or (key, place) == ("setitem", 2) else value
        # A tuple that is an index has an entry for each axis.
        is_index = (is_at or key in ("getitem", "setitem")) and place == 1 and type(value) is tuple
        is_sequence = key is np.block or key in _CHOOSING or (key in _JOINING and not place)
        if not (is_index or is_sequence):
            if not holds_symbolic(value):
                return plain(value)
            try:
                return assembled(value)
            except RaggedError:
                pass
        items = [prepared(each, -1) for each in value]
        return tuple(items) if isinstance(value, tuple) else items

    if arguments and (is_at or key in WRITING):
        writable(arguments[0], title)
    given = [prepared(each, place) for place, each in enumerate(arguments)]
    return given, {name: prepared(each, None) for name, each in options.items()}


def _check_data(title: str, value: Any) -> None:
    if type(value) is np.ndarray and value.dtype.kind == "O":
        detail = f"{title} cannot take an array of objects, as a table of mixed columns gives"
        raise TraceError(f"{detail}; convert with .to_numpy(float) or .astype(float)")
    if type(value).__module__.startswith("scipy.sparse"):
        raise TraceError(refusals.no_rule(f"scipy.sparse.{type(value).__name__}"))
    if type(value).__name__ in ("Series", "DataFrame"):
        check_numbers(value)
