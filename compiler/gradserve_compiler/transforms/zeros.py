"""Keeps a derivative exactly 0 for the elements that a selection or an index left out.

Such a 0 would become NaN if it were multiplied by an infinite slope. So this pass follows where a
linear value is 0 by construction, and moves each selection outward past the slopes:
`keep(g, mask) * slope` becomes `keep(g * slope, mask)`. A mask that meets no slope is dead code.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from gradserve_compiler.transforms.scan import dependents
from gradserve_compiler.transforms.scatters import join_scatters
from gradserve_compiler.transforms.transpose import linear_values
from gradserve_core.dtypes import MASK, Shape
from gradserve_core.ir import (
    Constant,
    Equation,
    Program,
    Value,
    closed,
    constant,
    evaluate,
    is_known,
)
from gradserve_core.primitives import elementwise, index, reduce
from gradserve_core.primitives.elementwise import convert, keep, less, not_equal
from gradserve_core.primitives.elementwise_rules import Elementwise
from gradserve_core.primitives.gather import GATHER, SCATTER_ADD
from gradserve_core.primitives.shape import (
    BROADCAST,
    RESHAPE,
    TRANSPOSE,
    broadcast,
    padded,
    reshape,
)

_EVERYWHERE, _NOWHERE = constant((), MASK, True), constant((), MASK, False)
_FLOAT = np.dtype("f4")


class _Masked(NamedTuple):
    """Describes a value that equals `keep(unmasked, mask)`. The mask broadcasts to its shape."""

    unmasked: Value
    mask: Value


def keep_zeros_exact(program: Program, is_linear: Sequence[bool]) -> Program:
    # Scatters are joined first, since each would get a mask as large as its table.
    program = join_scatters(program)
    linear = linear_values(program, is_linear)
    masked: dict[Value, _Masked] = {}

    def describe(source: Value, operand: Value) -> _Masked:
        is_zero = source not in linear and is_known(operand, 0)
        return masked.get(source) or _Masked(operand, _NOWHERE if is_zero else _EVERYWHERE)

    def visit(equation: Equation, operands: list[Value]) -> Sequence[Value]:
        primitive, params = equation.primitive, equation.params
        if not any(flags := [each in linear for each in equation.operands]):
            return primitive.bind(operands, params)
        if primitive.has_body:
            flags, _ = dependents(body := params["body"], flags, params.get("carries", 0))
            return primitive.bind(operands, {**params, "body": keep_zeros_exact(body, flags)})
        described = list(map(describe, equation.operands, operands))
        if _scales(equation):
            result, found = _scaled(
                equation, operands, place := flags.index(True), described[place]
            )
        elif primitive in (reduce.SOFTMAX_JVP, reduce.REDUCTION_JVP):
            # These mix the elements of each lane, and may have slopes that are not finite.
            lanes = _any(described[1].mask, operands[1], params["axes"])
            result = keep(*(found := _Masked(primitive(*operands, **params), lanes)))
        else:
            result = primitive(*operands, **params)
            found = _Masked(result, _moved_mask(equation, operands, [x.mask for x in described]))
        if not is_known(found.mask, True):
            masked[equation.results[0]] = found
        return [result]

    return closed(lambda *arguments: evaluate(program, arguments, visit), program.inputs)


def _scales(equation: Equation) -> bool:
    """Whether each element of the result is a multiple of the element that broadcasts to it."""
    primitive = equation.primitive
    if isinstance(primitive, Elementwise):
        return bool(primitive.linear)
    return primitive in (elementwise.CONVERT, BROADCAST, reduce.REDUCTION_VJP)


def _scaled(
    equation: Equation, operands: list[Value], place: int, given: _Masked
) -> tuple[Value, _Masked]:
    primitive, params, shape = equation.primitive, equation.params, equation.results[0].shape
    if primitive is keep:
        found = _Masked(broadcast(given.unmasked, shape), given.mask & operands[1])
        return keep(*found), found
    before, after = operands[:place], operands[place + 1 :]
    unmasked = primitive(*before, given.unmasked, *after, **params)
    if all(map(_keeps_zeros, before + after)):
        return primitive(*operands, **params), _Masked(unmasked, given.mask)
    return keep(unmasked, given.mask), _Masked(unmasked, given.mask & _winners(equation, before))


def _keeps_zeros(factor: Value) -> bool:
    return (
        isinstance(factor, Constant) and factor.slot is None and 0 < abs(factor.number) < math.inf
    )


def _winners(equation: Equation, operands: list[Value]) -> Value:
    """A lane's maximum or minimum is a selection too. In a lane with a NaN, no element loses."""
    op = equation.params.get("op")
    if op not in ("max", "min"):
        return _EVERYWHERE
    (x,), options = operands, {name: equation.params[name] for name in ("axes", "ties")}
    return ~(
        less(x, reduce.MAX(x, **options)) if op == "max" else less(reduce.MIN(x, **options), x)
    )


def _moved_mask(equation: Equation, operands: list[Value], masks: list[Value]) -> Value:
    """Where the result may differ from 0."""
    primitive, params, x, mask = equation.primitive, equation.params, operands[0], masks[0]
    if primitive in (elementwise.add, elementwise.subtract):
        return mask | masks[1]
    if primitive is index.UPDATE:
        return _updated_mask(x, masks, **params)
    if primitive is GATHER:
        return _gathered_mask(x, mask, operands[1])
    if primitive is SCATTER_ADD:
        return _scattered_mask(x, mask, operands[1], **params)
    if primitive in (reduce.SUM, reduce.MEAN):
        return _any(mask, x, **params)
    if primitive not in (RESHAPE, TRANSPOSE, index.SLICE):
        return _EVERYWHERE
    if mask.size == 1:
        return reshape(mask, ())
    mask = reshape(mask, padded(mask.shape, len(x.shape)))
    if primitive is index.SLICE:
        return index.take(mask, _narrowed(params["window"], mask))
    return primitive(broadcast(mask, x.shape) if primitive is RESHAPE else mask, **params)


def _along_rows(x: Value, mask: Value) -> Value:
    """The mask with all of x's batch and rows. It stays broadcast along the other two axes."""
    outer, _, _, inner = padded(mask.shape, 4)
    return broadcast(mask, (outer, *x.shape[1:3], inner))


def _gathered_mask(x: Value, mask: Value, indices: Value) -> Value:
    if padded(mask.shape, 4)[2] == 1:
        return mask
    return GATHER(_along_rows(x, mask), indices, is_unique=False)


def _scattered_mask(x: Value, mask: Value, indices: Value, rows: int, is_unique: bool) -> Value:
    # If a row's flags are all equal, putting any one of them there is cheaper than adding them.
    is_put = is_unique or padded(mask.shape, 4)[2] == 1
    flags = convert(_along_rows(x, mask), _FLOAT)
    return not_equal(SCATTER_ADD(flags, indices, rows=rows, is_unique=is_put), 0)


def _any(mask: Value, x: Value, axes: Shape) -> Value:
    """For each lane of x, whether the mask is true anywhere in it."""
    shape = padded(mask.shape, len(x.shape))
    if reduce.lane_length(shape, axes) == 1:
        return mask
    return not_equal(reduce.SUM(convert(reshape(mask, shape), _FLOAT), axes=axes), 0)


def _updated_mask(
    x: Value, masks: list[Value], windows: tuple[index.Window, ...], adds: bool
) -> Value:
    base, *written = masks
    is_full = is_known(base, True)
    all_written = all(is_known(each, True) for each in written)
    if (is_full and adds) or (all_written and (is_full or index.tiles(windows, x.shape))):
        return _EVERYWHERE
    # The mask stays one element long on the axes along which it does not change.
    shape = list(padded(base.shape, len(x.shape)))
    for window, mask in zip(windows, written, strict=True):
        lengths = iter(padded(mask.shape, len(index.window_shape(window))))
        for axis, entry in enumerate(window):
            if isinstance(entry, int) or next(lengths) != 1 or len(entry) != x.shape[axis]:
                shape[axis] = x.shape[axis]
    base = broadcast(base, shape)
    return index.update(base, written, [_narrowed(each, base) for each in windows], adds)


def _narrowed(window: index.Window, mask: Value) -> index.Window:
    """The window in a mask that is broadcast along some of the axes."""
    return tuple(
        entry if length != 1 else 0 if isinstance(entry, int) else range(min(1, len(entry)))
        for entry, length in zip(window, mask.shape, strict=True)
    )
