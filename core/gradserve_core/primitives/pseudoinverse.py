"""The pseudo-inverse of a tall or square matrix. Its derivatives hold the rank fixed."""

from collections.abc import Sequence

import numpy as np

from gradserve_core.dtypes import TensorType
from gradserve_core.ir import Example, Primitive, Value
from gradserve_core.primitives.elementwise import convert, keep, less, less_equal, not_equal, select
from gradserve_core.primitives.factors import factoring_cost
from gradserve_core.primitives.linalg import matmul
from gradserve_core.primitives.matrices import (
    adjoint,
    as_column,
    as_row,
    entries,
    example_matrices,
    last_axes,
    transposed,
)
from gradserve_core.primitives.reduce import SUM
from gradserve_core.primitives.rules import batch_lanes
from gradserve_core.primitives.spectral import rounding_level, singular_triple


def _is_dropped(values: Value, rcond: Value) -> Value:
    return less_equal(values, entries(values, range(1)) * as_column(rcond)) | less_equal(values, 0)


def _definition(a: Value, rcond: Value, truncates: bool) -> Value:
    u, values, v = singular_triple(a)
    inverses = keep(1 / values, ~_is_dropped(values, rcond))
    return matmul(v * as_row(convert(inverses, a.dtype)), adjoint(u))


def _jvp(
    tangents: Sequence[Value | None], out: Value, a: Value, rcond: Value, truncates: bool
) -> Value | None:
    """Golub and Pereyra's formula, which needs no singular vectors and so no gaps between values.

    The products are ordered so that none is as large as the long side squared.
    """
    if not (t := tangents[0]):
        return None
    inner = matmul(out, t)
    outside_range = adjoint(t) - matmul(matmul(adjoint(t), a), out)
    in_null_space = adjoint(inner) - matmul(matmul(out, a), adjoint(inner))
    found = matmul(in_null_space - inner, out) + matmul(matmul(out, adjoint(out)), outside_range)
    return found + _truncation_term(a, rcond, t) if truncates else found


def _truncation_term(a: Value, rcond: Value, t: Value) -> Value:
    """What that formula lacks where a dropped singular value is more than rounding error."""
    u, values, v = singular_triple(a)
    is_dropped = _is_dropped(values, rcond)
    is_lost = is_dropped & less(rounding_level(values), values)
    # The vectors of other matrices are masked, since they need not have derivatives.
    has_lost = not_equal(SUM(convert(is_lost, values.dtype), axes=last_axes(values)), 0)
    u, v = (keep(each, as_column(has_lost)) for each in (u, v))
    values = keep(values, has_lost)
    is_pair = as_column(~is_dropped) & as_row(is_lost)
    kept = select(is_pair, as_column(values), 1)
    ratios = keep(as_row(values), is_pair) / kept
    weights = ratios / (1 - ratios * ratios) / kept / kept
    ratios, weights = (convert(each + transposed(each), a.dtype) for each in (ratios, weights))
    x = matmul(adjoint(u), matmul(t, v))
    return matmul(matmul(v, (adjoint(x) * ratios + x) * weights), adjoint(u))


# Singular values up to `rcond` times the largest count as 0. Without `truncates`, rcond is so small
# that those are only rounding error.
PSEUDOINVERSE = Primitive(
    name="pseudoinverse",
    type_rule=lambda a, rcond, truncates: TensorType((*a.shape[:-2], *a.shape[:-3:-1]), a.dtype),
    jvp=_jvp,
    definition=_definition,
    batch=batch_lanes("pseudoinverse"),
    cost=factoring_cost,
    examples=[
        Example([example_matrices(3, 2, True), np.array([1e-9, 0.9])], {"truncates": True}),
    ],
)
