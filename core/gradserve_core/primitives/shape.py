"""Primitives that arrange elements anew without changing them."""

from collections.abc import Sequence
from typing import Any

from gradserve_core.dtypes import Shape, TensorType
from gradserve_core.ir import PRIMITIVES, Constant, Example, Primitive, Value
from gradserve_core.primitives.rules import floats


def reshape(x: Value, shape: Sequence[int]) -> Value:
    return RESHAPE(x, shape=tuple(shape))


def broadcast(x: Value, shape: Sequence[int]) -> Value:
    return BROADCAST(x, shape=tuple(shape))


def transpose(x: Value, axes: Sequence[int]) -> Value:
    return TRANSPOSE(x, axes=tuple(axes))


def moveaxis(x: Value, source: int, destination: int) -> Value:
    axes = list(range(len(x.shape)))
    axes.insert(destination % len(axes), axes.pop(source))
    return transpose(x, axes)


def padded(shape: Shape, rank: int) -> Shape:
    """With ones in front, as broadcasting to that rank sees it."""
    return (1,) * (rank - len(shape)) + shape


def align_batch(x: Value, rank: int) -> Value:
    """Puts ones behind the batch's axis, so that each member broadcasts to `rank` as it did."""
    return reshape(x, (x.shape[0], *padded(x.shape[1:], rank)))


def unbroadcast(cotangent: Value, shape: Shape) -> Value:
    """Sums over the axes along which a tensor of that shape was broadcast."""
    own = padded(shape, len(cotangent.shape))
    axes = tuple(axis for axis, size in enumerate(cotangent.shape) if size != own[axis])
    return reshape(PRIMITIVES["sum"](cotangent, axes=axes) if axes else cotangent, shape)


def _with_shape(x: Value, shape: Shape) -> TensorType:
    return TensorType(shape, x.dtype)


def _simplify_reshape(x: Value, shape: Shape) -> Value | None:
    if earlier := x.made_by(RESHAPE):
        return reshape(earlier.operands[0], shape)
    return _unchanged(x, shape)


def _simplify_broadcast(x: Value, shape: Shape) -> Value | None:
    if earlier := x.made_by(BROADCAST):
        return broadcast(earlier.operands[0], shape)
    return _unchanged(x, shape)


def _unchanged(x: Value, shape: Shape) -> Value | None:
    if isinstance(x, Constant):
        return x.with_shape(shape)
    return x if x.shape == shape else None


def _permuted(items: Sequence[Any], axes: Sequence[int]) -> tuple[Any, ...]:
    return tuple(items[axis] for axis in axes)


def _simplify_transpose(x: Value, axes: Shape) -> Value | None:
    if earlier := x.made_by(TRANSPOSE):
        return transpose(earlier.operands[0], _permuted(earlier.params["axes"], axes))
    moved = [axis for axis in axes if x.shape[axis] != 1]
    is_in_order = isinstance(x, Constant) or moved == sorted(moved)
    return reshape(x, _permuted(x.shape, axes)) if is_in_order else None


RESHAPE = Primitive(
    name="reshape",
    type_rule=_with_shape,
    linear=[0],
    transpose=lambda g, is_linear, x, shape: [reshape(g, x.shape)],
    batch=lambda size, is_batched, x, shape: reshape(x, (size, *shape)),
    simplify=_simplify_reshape,
    examples=[Example([floats(2, 3)], {"shape": (3, 1, 2)})],
)
BROADCAST = Primitive(
    name="broadcast",
    type_rule=_with_shape,
    linear=[0],
    transpose=lambda g, is_linear, x, shape: [unbroadcast(g, x.shape)],
    batch=lambda size, is_batched, x, shape: broadcast(align_batch(x, len(shape)), (size, *shape)),
    simplify=_simplify_broadcast,
    examples=[Example([floats(3, 1)], {"shape": (2, 3, 4)})],
)
TRANSPOSE = Primitive(
    name="transpose",
    type_rule=lambda x, axes: TensorType(_permuted(x.shape, axes), x.dtype),
    linear=[0],
    transpose=lambda g, is_linear, x, axes: [transpose(g, [*map(axes.index, range(len(axes)))])],
    batch=lambda size, is_batched, x, axes: transpose(x, [0, *(axis + 1 for axis in axes)]),
    simplify=_simplify_transpose,
    examples=[Example([floats(2, 3, 4)], {"axes": (1, 2, 0)})],
)
