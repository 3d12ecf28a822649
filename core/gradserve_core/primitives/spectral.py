"""The eigenvalues of Hermitian matrices, singular values, and their vectors.

A vector whose value is repeated has no derivative. Its tangent is NaN, which reaches nothing
unless that very vector is used.
"""

import math
from collections.abc import Sequence

from gradserve_core.dtypes import TensorType, real_dtype
from gradserve_core.ir import Example, Primitive, Value
from gradserve_core.primitives.elementwise import (
    absolute,
    conjugated,
    convert,
    equal,
    keep,
    less,
    less_equal,
    select,
    sign,
)
from gradserve_core.primitives.factors import factoring_cost, factors
from gradserve_core.primitives.index import INDEX
from gradserve_core.primitives.linalg import matmul
from gradserve_core.primitives.matrices import (
    adjoint,
    as_column,
    as_row,
    example_matrices,
    hermitian,
    imaginary_part,
    last_axes,
    only_diagonal,
    real_part,
    where_defined,
)
from gradserve_core.primitives.reduce import MAX, SUM
from gradserve_core.primitives.rules import batch_lanes
from gradserve_core.primitives.scan import CUMSUM
from gradserve_core.primitives.shape import reshape

# The first element of a vector that has this share of the largest one's size is real and positive.
# It is below 1 because elements of equal size are common, and rounding would choose among them.
LEADING_SHARE = 0.9
EPSILON = 2.0**-52


def singular_triple(a: Value) -> tuple[Value, Value, Value]:
    """U, the singular values and V, of a tall or square matrix."""
    return SVD(a, part="u"), SVD(a, part="values"), SVD(a, part="v")


def rounding_level(values: Value) -> Value:
    """Values of one matrix that are no further apart than this may be equal but for rounding."""
    largest = MAX(absolute(values), axes=last_axes(values), ties="split")
    return largest * (EPSILON * (8 + 2 * math.sqrt(values.shape[-1])))


def _down_columns(x: Value) -> Value:
    return SUM(x, axes=last_axes(x, 2)[:1])


def _leading(vectors: Value, x: Value) -> Value:
    """For each column, x's element in the place of the vector's leading one."""
    sizes, (axis, _) = absolute(vectors), last_axes(vectors, 2)
    is_large = less_equal(MAX(sizes, axes=(axis,), ties="split") * LEADING_SHARE, sizes)
    before = CUMSUM(convert(is_large, INDEX), axis=axis, exclusive=True, reverse=False)
    return _down_columns(keep(x, is_large & equal(before, 0)))


def _phase_change(vectors: Value, tangents: Value) -> Value:
    """How fast each vector must turn back, for its leading element to stay real."""
    return imaginary_part(_leading(vectors, tangents)) / _leading(vectors, vectors)


def _eigh(a: Value, part: str) -> Value:
    found = factors(hermitian(a), "eigh")[part]
    if part == "values":
        return real_part(found)
    return found * conjugated(sign(_leading(found, found)))


def _svd(a: Value, part: str) -> Value:
    """A tall matrix has the singular values of its R."""
    tall = factors(a, "qr") if a.shape[-2] > a.shape[-1] else None
    square = factors(tall["r"] if tall else a, "svd")
    if part == "values":
        return real_part(square["values"])
    v = adjoint(square["vh"])
    found = (v if part == "v" else square["u"]) * conjugated(sign(_leading(v, v)))
    return matmul(tall["q"], found) if tall and part == "u" else found


def _reciprocal(x: Value, exists: Value, like: Value) -> Value:
    return convert(keep(1 / select(exists, x, 1), exists), like.dtype)


def _inverse_gaps(values: Value, like: Value) -> tuple[Value, Value]:
    """1 / (values[j] - values[i]), or 0 for equal ones, and a row that marks the single values."""
    gaps = as_row(values) - as_column(values)
    is_apart = less(as_column(rounding_level(values)), absolute(gaps))
    is_single = equal(_down_columns(convert(is_apart, INDEX)), values.shape[-1] - 1)
    return _reciprocal(gaps, is_apart, like), is_single


def _values_tangent(left: Value, moved: Value, out: Value) -> Value:
    return reshape(_down_columns(real_part(conjugated(left) * moved)), out.shape)


def _eigh_jvp(tangents: Sequence[Value], out: Value, a: Value, part: str) -> Value:
    v = EIGH(a, part="vectors")
    moved = matmul(hermitian(tangents[0]), v)
    if part == "values":
        return _values_tangent(v, moved, out)
    inverse_gaps, is_single = _inverse_gaps(EIGH(a, part="values"), a)
    dv = matmul(v, matmul(adjoint(v), moved) * inverse_gaps)
    return where_defined(dv - v * _phase_change(v, dv) if a.dtype.kind == "c" else dv, is_single)


def _svd_jvp(tangents: Sequence[Value], out: Value, a: Value, part: str) -> Value:
    u, values, v = singular_triple(a)
    moved = matmul(tangents[0], v)
    if part == "values":
        return _values_tangent(u, moved, out)
    x, (inverse_gaps, is_single) = matmul(adjoint(u), moved), _inverse_gaps(values, a)
    sums = as_row(values) + as_column(values)
    # Both sets of vectors turn together with x's Hermitian part, and apart with its skew part.
    together = (x + adjoint(x)) * inverse_gaps * 0.5
    apart = (x - adjoint(x)) * _reciprocal(sums, less(0, sums), a) * 0.5
    # The diagonal only changes phases, and V's is fixed, so all of that goes to U.
    dv = matmul(v, together - (apart - only_diagonal(apart)))
    if part == "v":
        found, is_defined = dv, is_single
    else:
        is_positive = less(as_column(rounding_level(values)), as_row(values))
        found = matmul(u, together + apart + only_diagonal(apart))
        if a.shape[-2] > a.shape[-1]:
            found = found + (moved - matmul(u, x)) * _reciprocal(as_row(values), is_positive, a)
        is_defined = is_single & is_positive
    if a.dtype.kind == "c":
        found = found - out * _phase_change(v, dv)
    return where_defined(found, is_defined)


def _type(a: Value, part: str) -> TensorType:
    *stack, _, n = a.shape
    if part == "values":
        return TensorType((*stack, n), real_dtype(a.dtype))
    return TensorType(a.shape if part == "u" else (*stack, n, n), a.dtype)


# It reads the lower triangle. Its `part` is "values", which ascend, or "vectors".
EIGH: Primitive = Primitive(
    name="eigh",
    type_rule=_type,
    jvp=_eigh_jvp,
    definition=_eigh,
    batch=batch_lanes("eigh"),
    cost=factoring_cost,
    examples=[
        Example([example_matrices(3, 3)], {"part": "values"}),
        Example([example_matrices(3, 3, is_complex=True)], {"part": "vectors"}),
    ],
)
# The matrix is tall or square. Its `part` is "u", "values", which descend, or "v".
SVD: Primitive = Primitive(
    name="svd",
    type_rule=_type,
    jvp=_svd_jvp,
    definition=_svd,
    batch=batch_lanes("svd"),
    cost=factoring_cost,
    examples=[
        Example([example_matrices(3, 2, is_complex=True)], {"part": "u"}),
        Example([example_matrices(3, 3)], {"part": "values"}),
        Example([example_matrices(3, 3)], {"part": "v"}),
    ],
)
