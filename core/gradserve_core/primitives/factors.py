"""The factors of matrices, as LAPACK and cuSOLVER compute them. They have no derivatives.

Each factor that a user sees is a primitive of its own, with a jvp rule, and its definition calls
`factors`. Equal equations are merged, so a matrix is still factorised once. And the derivative of a
factor that is not used is never computed, which matters where it does not exist.
"""

import math
from itertools import accumulate

from gradserve_core.dtypes import Shape, TensorType
from gradserve_core.errors import TooLargeError
from gradserve_core.ir import Example, Primitive, Value
from gradserve_core.primitives.elementwise import absolute, equal, keep, select
from gradserve_core.primitives.linalg import FUSED_PER_UNIT
from gradserve_core.primitives.matrices import entries, last_axes
from gradserve_core.primitives.reduce import SUM
from gradserve_core.primitives.rules import batch_lanes, flat, floats
from gradserve_core.primitives.shape import reshape

# A library's call cannot be stopped. So a matrix may take no more work than a square one with this
# many rows. Cholesky factors and triangular solves go in blocks, and have no limit.
MOST_ROWS = {"lu": 16384, "qr": 4096, "eigh": 4096, "svd": 2560}
# The libraries count elements in 32 bits.
MOST_ELEMENTS = 2**28


def check_factorable(method: str, m: int, n: int) -> None:
    most = MOST_ROWS[method]
    if m * n * min(m, n) > most**3 or m * n > MOST_ELEMENTS:
        detail = f"it needs the {method} factorisation of a {m:,} by {n:,} matrix"
        limit = f"the largest is {most:,} by {most:,}, or one of as much work"
        raise TooLargeError(f"{detail}; {limit}, with {MOST_ELEMENTS:,} elements at most")


def factor_shapes(method: str, m: int, n: int) -> dict[str, Shape]:
    """Only "qr" takes a matrix that is not square, and that one must be tall."""
    methods: dict[str, dict[str, Shape]] = {
        "lu": {"lu": (n, n), "pivots": (n,)},
        "qr": {"q": (m, n), "r": (n, n)},
        "eigh": {"values": (n,), "vectors": (n, n)},
        "svd": {"u": (n, n), "values": (n,), "vh": (n, n)},
    }
    return methods[method]


def factors(a: Value, method: str) -> dict[str, Value]:
    """By name. All have a's dtype, which is float64 or complex128.

    A matrix that is not finite has factors of NaN. The libraries get zeros in its place, since they
    might hang on it or lose the NaN.
    """
    check_factorable(method, *a.shape[-2:])
    is_finite = equal(SUM(absolute(a * 0), axes=last_axes(a, 2)), 0)
    packed, shapes = (
        FACTORS(keep(a, is_finite), method=method),
        factor_shapes(method, *a.shape[-2:]),
    )
    starts, found = accumulate(map(math.prod, shapes.values()), initial=0), {}
    for (name, shape), at in zip(shapes.items(), starts, strict=False):
        part = entries(packed, range(at, at + math.prod(shape)))
        if name != "pivots":
            part = select(reshape(is_finite, is_finite.shape[:-1]), part, math.nan)
        found[name] = reshape(part, a.shape[:-2] + shape)
    return found


def factoring_cost(a: Value, *others: Value, **params: object) -> int:
    return a.size * a.shape[-1] // FUSED_PER_UNIT


def _packed_type(a: Value, method: str) -> TensorType:
    size = sum(map(math.prod, factor_shapes(method, *a.shape[-2:]).values()))
    return TensorType((*a.shape[:-2], size), a.dtype)


# Its last axis has a matrix's factors end to end. It enters a program only once all derivatives
# have been taken, so the examples of the primitives that it defines are what tests it.
FACTORS = Primitive(
    name="factors",
    type_rule=_packed_type,
    jvp=flat,
    batch=batch_lanes("factors"),
    examples=[Example([floats(0, 2, 2)], {"method": method}) for method in MOST_ROWS],
)
