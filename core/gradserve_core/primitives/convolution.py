"""The correlation of two signals, of which a convolution and all of its derivatives are made."""

from gradserve_core.dtypes import TensorType
from gradserve_core.ir import Example, Primitive, Value
from gradserve_core.primitives.index import take, window_along
from gradserve_core.primitives.rules import batch_lanes, complexes, floats


def flipped(x: Value) -> Value:
    return take(x, window_along(x.shape, len(x.shape) - 1, range(x.shape[-1])[::-1]))


def _transpose(
    g: Value, is_linear: list[bool], x: Value, y: Value, offset: int, length: int
) -> list[Value]:
    if is_linear[0]:
        return [CORRELATE(g, flipped(y), offset=1 - y.shape[-1] - offset, length=x.shape[-1])]
    return [CORRELATE(x, g, offset=offset, length=y.shape[-1])]


def _cost(x: Value, y: Value, offset: int, length: int) -> int:
    return y.size * min(length, x.shape[-1]) // 4


# out[..., i] is the sum of x[..., i + j + offset] * y[..., j], over the j for which both exist.
# Nothing is padded with zeros, so a NaN or an infinity reaches only the sums that it is a part of.
CORRELATE: Primitive = Primitive(
    name="correlate",
    type_rule=lambda x, y, offset, length: TensorType((*x.shape[:-1], length), x.dtype),
    linear=[0, 1],
    transpose=_transpose,
    batch=batch_lanes("correlate"),
    cost=_cost,
    examples=[
        Example([floats(2, 7), floats(2, 3)], {"offset": -2, "length": 9}),
        Example([complexes(3), complexes(5)], {"offset": -3, "length": 2}),
    ],
)
