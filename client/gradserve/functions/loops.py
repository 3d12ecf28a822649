"""A loop whose body is traced once."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from gradserve.tracing import trees
from gradserve.tracing.bodies import Body, as_argument
from gradserve.tracing.steps import converted
from gradserve.tracing.trace import Trace
from gradserve.tracing.values import Traced
from gradserve_core.dtypes import TensorType, has_gradient, promote
from gradserve_core.errors import InvalidArgumentError, TraceError, quote


def scan(
    step: Callable[[Any, Any], tuple[Any, Any]],
    init: Any,
    xs: Any,
    reverse: bool = False,
    *,
    length: int | None = None,
) -> tuple[Any, Any]:
    """Runs `carry, y = step(carry, x)` for each row x of xs. Gives the last carry and all ys.

    All of them are trees, and the ys are stacked. With `reverse` it starts at the last row. xs may
    be None if `length` gives the number of turns. The carry keeps its shapes, but a dtype may
    widen, as when it starts as 0.
    """
    tables, layout = trees.flatten(xs)
    first, structure = trees.flatten(init)
    trees.check_tensors("scan's init and xs", first + tables)
    count = _count(tables, length)

    def turn(*leaves: Any) -> tuple[list[Any], Any]:
        carry, x = leaves[: len(first)], leaves[len(first) :]
        found = step(structure.unflatten(carry), layout.unflatten(x))
        if not isinstance(found, tuple | list) or len(found) != 2:
            raise TraceError(f"scan's step must return a pair, (carry, y), not {quote(found)}")
        carried, y = found
        return trees.leaves_like("the carry that scan's step returns", carried, structure), y

    run = _on_arrays if Trace.active() is None else _traced
    last, ys = run(turn, first, tables, count, bool(reverse))
    return structure.unflatten(last), ys


def _count(tables: Sequence[Any], length: int | None) -> int:
    if not all(map(np.ndim, tables)):
        detail = "scan's xs has a leaf with no axes; a list is a tree of its items"
        raise InvalidArgumentError(f"{detail}, so pass np.array of it", "xs")
    lengths = {len(each) for each in tables} | ({length} - {None})
    if len(lengths) != 1 or not isinstance(count := min(lengths), int | np.integer) or count < 0:  # type: ignore[type-var]
        found = f"lengths {sorted(map(quote, lengths))}" if lengths else "neither xs nor a length"
        raise InvalidArgumentError(f"scan needs one number of turns, but has {found}", "xs")
    return int(count)


def _on_arrays(
    turn: Callable[..., Any], carry: list[Any], tables: list[Any], count: int, reverse: bool
) -> tuple[list[Any], Any]:
    def copies(leaves: Sequence[Any]) -> list[Any]:
        return [each.copy() if isinstance(each, np.ndarray) else each for each in leaves]

    tables, rows = [np.asarray(each) for each in tables], []
    if not count:
        # One turn on zeros shows what the ys would be like.
        with np.errstate(all="ignore"):
            zeros = [np.zeros(each.shape[1:], each.dtype) for each in tables]
            leaves, structure = trees.flatten(turn(*copies(carry), *zeros)[1])
        return carry, structure.unflatten([np.stack([each])[:0] for each in leaves])
    for at in range(count)[:: -1 if reverse else 1]:
        # As in a trace, a write in the step reaches neither its caller's arrays nor earlier ys.
        carry, y = turn(*copies([*carry, *(each[at] for each in tables)]))
        leaves, structure = trees.flatten(y)
        rows.append(copies(leaves))
    columns = zip(*rows[:: -1 if reverse else 1], strict=True)
    return carry, structure.unflatten([np.stack(each) for each in columns])


def _traced(
    turn: Callable[..., Any], carry: list[Any], given: list[Any], count: int, reverse: bool
) -> tuple[list[Any], Any]:
    first, tables = list(map(as_argument, carry)), list(map(as_argument, given))
    rows = [TensorType(each.shape[1:], each.dtype) for each in tables]
    while True:
        body = Body(turn, [*first, *rows])
        settled = list(map(_settled, first, body.outputs, carry))
        if all(a is b for a, b in zip(first, settled, strict=True)):
            break
        first = settled
    if not body.outputs:
        return body.result(iter([]))  # type: ignore[no-any-return]
    ys = [TensorType((count, *y.shape), y.dtype) for y in body.outputs[len(first) :]]
    options = {"length": count, "reverse": reverse}
    found = body.apply("scan", tables, body.outputs[: len(first)] + ys, options=options, init=first)
    return body.result(found)  # type: ignore[no-any-return]


def _settled(first: Traced, returned: Traced, given: Any) -> Traced:
    """The first carry, in the dtype that the step turns it into."""
    if first.shape != returned.shape:
        detail = f"scan's carry must keep its shape, but {first!r} becomes {returned!r}"
        raise TraceError(f"{detail}; start it with that shape, as np.zeros does")
    if type(given) is int and not has_gradient(first.dtype) and has_gradient(returned.dtype):
        return as_argument(given, as_float=True)
    dtype = promote(0.0 if first.is_weak else first.dtype, returned.dtype)
    return first if dtype == first.dtype else converted(first, dtype).as_array(first.is_array)
