"""Cumulative sums and products, and the linear recurrence that their derivatives are made of.

Nothing here divides, so every order of derivative is right at zeros. cumprod's gradient has its
own kernel. Its other derivatives are worked out in float64, where float32's partial products fit.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np

from gradserve_core.ir import Example, Primitive, Value, constant
from gradserve_core.primitives.elementwise import absorbing_multiply, convert, in_double
from gradserve_core.primitives.index import INDEX, shift
from gradserve_core.primitives.rules import (
    batch_lanes,
    complexes,
    floats,
    like_first,
    transposed_by,
)


def arange(length: int) -> Value:
    return CUMSUM(constant((length,), INDEX, 1), axis=0, exclusive=True, reverse=False)


def linear_recurrence(a: Value, b: Value, axis: int, reverse: bool) -> Value:
    """h[i] = a[i] * h[i - 1] + b[i], where h is 0 before the first element."""
    return LINEAR_RECURRENCE(a, b, axis=axis, reverse=reverse)


def _recurrence_jvp(
    tangents: Sequence[Value | None], out: Value, a: Value, b: Value, axis: int, reverse: bool
) -> Value:
    da, db = tangents
    if not da:
        assert db
        return linear_recurrence(a, db, axis, reverse)
    a = in_double(a)
    previous = shift(linear_recurrence(a, in_double(b), axis, reverse), axis, reverse)
    added = absorbing_multiply(in_double(da), previous)
    wide = linear_recurrence(a, added + in_double(db) if db else added, axis, reverse)
    return convert(wide, out.dtype)


def _run_back(a: Value, g: Value, axis: int, reverse: bool) -> Value:
    """The transpose of the recurrence in b: h[i] = a[i + 1] * h[i + 1] + g[i]."""
    return linear_recurrence(shift(a, axis, not reverse), g, axis, not reverse)


def _cumprod_jvp(x: Value, t: Value, axis: int, exclusive: bool, reverse: bool) -> Value:
    before = CUMPROD(wide := in_double(x), axis=axis, exclusive=True, reverse=reverse)
    found = linear_recurrence(wide, absorbing_multiply(before, in_double(t)), axis, reverse)
    return convert(shift(found, axis, reverse) if exclusive else found, x.dtype)


def _cumprod_vjp(x: Value, g: Value, axis: int, exclusive: bool, reverse: bool) -> Value:
    before = CUMPROD(wide := in_double(x), axis=axis, exclusive=True, reverse=reverse)
    g = in_double(shift(g, axis, not reverse) if exclusive else g)
    return convert(absorbing_multiply(before, _run_back(wide, g, axis, reverse)), x.dtype)


def _examples(*others: Any) -> list[Example]:
    with_zeros = np.array([[1.5, 0, -2, 0.5], [0, 3, 0, -1]])
    return [
        Example([with_zeros, *others], {"axis": 1, "exclusive": exclusive, "reverse": reverse})
        for exclusive in (False, True)
        for reverse in (False, True)
    ] + [
        Example(
            [complexes(3, 2)] * (1 + len(others)), {"axis": 0, "exclusive": False, "reverse": False}
        )
    ]


CUMSUM: Primitive = Primitive(
    name="cumsum",
    type_rule=like_first,
    linear=[0],
    transpose=lambda g, is_linear, x, axis, exclusive, reverse: [
        CUMSUM(g, axis=axis, exclusive=exclusive, reverse=not reverse)
    ],
    batch=batch_lanes("cumsum"),
    examples=_examples(),
)
CUMPROD = Primitive(
    name="cumprod",
    type_rule=like_first,
    jvp=lambda tangents, out, x, **params: CUMPROD_JVP(x, tangents[0], **params),
    batch=batch_lanes("cumprod"),
    examples=_examples(),
)
CUMPROD_JVP: Primitive = Primitive(
    name="cumprod_jvp",
    type_rule=like_first,
    linear=[1],
    transpose=transposed_by("cumprod_vjp"),
    definition=_cumprod_jvp,
    batch=batch_lanes("cumprod_jvp"),
    examples=_examples(floats(2, 4)),
)
CUMPROD_VJP = Primitive(
    name="cumprod_vjp",
    type_rule=like_first,
    linear=[1],
    transpose=transposed_by("cumprod_jvp"),
    definition=_cumprod_vjp,
    batch=batch_lanes("cumprod_vjp"),
    examples=_examples(floats(2, 4)),
)
LINEAR_RECURRENCE = Primitive(
    name="linear_recurrence",
    type_rule=like_first,
    linear=[1],
    jvp=_recurrence_jvp,
    transpose=lambda g, is_linear, a, b, axis, reverse: [_run_back(a, g, axis, reverse)],
    batch=batch_lanes("linear_recurrence"),
    examples=[
        Example([np.array([[2, 0, -1.5, 3]]), floats(1, 4)], {"axis": 1, "reverse": False}),
        Example([complexes(4, 2), complexes(4, 2)], {"axis": 0, "reverse": True}),
    ],
)
