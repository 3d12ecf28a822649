"""Calls a function on stand-ins for some of its arguments, and gives the graph that it computes."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from gradserve.tracing import assignment, reductions, shapes  # noqa: F401 - they add the rules
from gradserve.tracing.steps import lift
from gradserve.tracing.trace import Trace
from gradserve.tracing.values import Symbolic, Traced, starts_as_array
from gradserve_core.dtypes import COMPLEX, FLOATS, DType, Shape, widest
from gradserve_core.errors import InvalidArgumentError, TraceError, quote
from gradserve_core.operands import as_arrays

LARGEST_HALF = 65504


class Graph(NamedTuple):
    """`options` are the request's steps, output and wrt."""

    inputs: dict[str, Any]
    options: dict[str, Any]
    shape: Shape
    dtype: DType
    # Of every input and step, by name.
    shapes: Mapping[str, Shape]

    def gradients(self, reply: Mapping[str, Any]) -> tuple[Any, ...]:
        return tuple(reply["grads"][name] for name in self.options["wrt"])


def capture(
    function: Callable[..., Any],
    arguments: Sequence[Any],
    keywords: Mapping[str, Any],
    argnums: Sequence[int],
    copy: bool = False,
) -> Graph:
    """With `copy`, the graph holds the arrays as they are now, whatever becomes of them later."""
    given = [_frozen(each, copy) for each in arguments]
    trace = Trace(unchanging=[each for each in given if type(each) is np.ndarray])
    if any(type(n) is not int or not -len(given) <= n < len(given) for n in argnums):
        detail = f"argnums is {quote(argnums)}, but there are {len(given)} positional arguments"
        raise InvalidArgumentError(detail, "argnums")
    places = [number % len(given) for number in argnums]
    with trace.recording():
        for place, tensor in _differentiable(given, places).items():
            given[place] = Traced(trace, trace.input(tensor), tensor.shape, tensor.dtype)
            given[place].is_array = starts_as_array(arguments[place])
        wrt = [given[place].name for place in places]
        try:
            result = function(*given, **keywords)
        except ValueError as error:
            # NumPy hides why it could not store a stand-in behind "setting an array element".
            if isinstance(error.__cause__, TraceError):
                hint = "use np.stack, or np.zeros_like of a traced value"
                raise TraceError(f"a NumPy array cannot hold traced values; {hint}") from error
            raise
        if not isinstance(result, Symbolic | np.ndarray | np.generic | int | float):
            raise TraceError(f"a traced function must return one tensor, not {quote(result)}")
        out = lift(result)
    return Graph(*trace.request(out.name, wrt), out.shape, out.dtype, trace.shapes)


def keeping_symbolic(value: Any) -> Any:
    """For `as_arrays`, where a handle may stand for an array."""
    return (
        value
        if isinstance(value, Symbolic) and not isinstance(value, Traced)
        else np.asarray(value)
    )


def _frozen(argument: Any, copy: bool) -> Any:
    """An array that the function cannot change need not be copied when it is used."""
    if type(argument) is not np.ndarray:
        return argument
    frozen = argument.copy() if copy else argument.view()
    frozen.flags.writeable = False
    return frozen


def _differentiable(arguments: list[Any], places: list[int]) -> dict[int, Any]:
    """Numbers and lists take the dtype of the widest floating array among all the arguments."""
    dtypes = (getattr(each, "dtype", None) for each in arguments)
    lender = widest([d for d in dtypes if isinstance(d, np.dtype) and d in FLOATS + COMPLEX])
    real, found = np.zeros((), lender).real, {}
    for place in places:
        name, value = f"argument {place}", arguments[place]
        if type(value) is float and abs(value) < LARGEST_HALF:
            # The usual case, for which the checks below would take a tenth of a whole call.
            found[place] = np.array(value, real.dtype)
            continue
        found[place] = as_arrays({"lender": real, name: value}, keeping_symbolic)[name]
        if found[place].dtype.kind == "i":
            detail = f"{name} is {found[place].dtype} and has no gradient; give it a floating dtype"
            raise InvalidArgumentError(detail, "argnums")
    return found
