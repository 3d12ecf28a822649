"""The record of an elementwise primitive, from which all of its rules follow."""

import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import lru_cache, reduce
from typing import Any, Literal, TypeAlias

import numpy as np

from gradserve_core.dtypes import MASK, DType, Shape, TensorType, kind_of, real_dtype, tangent_dtype
from gradserve_core.ir import Constant, Example, Primitive, Value, constant
from gradserve_core.primitives.shape import align_batch, unbroadcast

# slope(t, out, *operands) gives the result's tangent for one operand's tangent t, or None for 0.
Slope: TypeAlias = Callable[..., Value | None]

ELEMENTWISE: dict[str, "Elementwise"] = {}
# Stands in place of a slope for an operand in which the primitive is linear.
LINEAR: Any = "linear"
_EXAMPLE_SHAPES = [(2, 3), (3,), (2, 1)]

broadcast_shapes: Callable[..., Shape] = lru_cache(maxsize=4096)(np.broadcast_shapes)


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class Elementwise(Primitive):
    """Its operands broadcast, and all but its masks have one dtype. See `elementwise`."""

    function: Callable[..., Any]
    cuda: str
    arity: int
    kinds: str
    masks: Sequence[int]
    work: int
    commutes: bool
    is_step: bool
    is_common: bool

    def __call__(self, *operands: Value | float, **params: Any) -> Value:
        """A number takes the dtype of the values beside it."""
        values = (each for place, each in enumerate(operands) if place not in self.masks)
        dtype = next(each.dtype for each in values if isinstance(each, Value))
        given = [
            each if isinstance(each, Value) else constant((), dtype, each) for each in operands
        ]
        return self.bind(given, params)[0]


def elementwise(
    name: str,
    function: Callable[..., Any],
    cuda: str,
    *slopes: Slope,
    kinds: str = "f",
    result: Literal["same", "real", "mask"] = "same",
    masks: Sequence[int] = (),
    work: int = 1,
    commutes: bool = False,
    is_step: bool = True,
    is_common: bool = False,
    folds: bool = True,
    domain: tuple[float, float] = (-2, 2),
    simplify: Callable[..., Value | None] | None = None,
    transpose: Callable[..., list[Value]] | None = None,
) -> Elementwise:
    """Defines an elementwise primitive, with one slope for each operand.

    `function` computes it in NumPy, and `cuda` is an expression in x, y and z. `kinds` has NumPy's
    letters for the dtypes that it takes. `masks` are the places of operands that are masks. `work`
    counts additions. With `is_step` it is a step on the wire too, and if `function` is a ufunc,
    that ufunc is traced. Only primitives with `is_common` are in the smaller and faster of the two
    CUDA kernels. Without `folds`, `function` is never called while a program is built. The tests
    draw its operands from `domain`.
    """

    def type_rule(*operands: Value) -> TensorType:
        (dtype,) = {each.dtype for place, each in enumerate(operands) if place not in masks}
        assert kind_of(dtype) in kinds, (name, dtype)
        dtype = MASK if result == "mask" else real_dtype(dtype) if result == "real" else dtype
        return TensorType(broadcast_shapes(*[each.shape for each in operands]), dtype)

    def jvp(tangents: Sequence[Value | None], out: Value, *operands: Value) -> Value | None:
        terms = []
        for place, (slope, t) in enumerate(zip(slopes, tangents, strict=True)):
            if t and slope is LINEAR:
                terms.append(primitive(*operands[:place], t, *operands[place + 1 :]))
            elif t and (term := slope(t, out, *operands)):
                terms.append(term)
        return reduce(operator.add, terms) if terms else None

    def scale(g: Value, is_linear: Sequence[bool], *operands: Value) -> list[Value]:
        """Scaling each element is its own transpose."""
        place = is_linear.index(True)
        scaled = primitive(*operands[:place], g, *operands[place + 1 :])
        return [unbroadcast(scaled, operands[place].shape)]

    def batch(size: int, is_batched: Sequence[bool], *operands: Value) -> Value:
        pairs = list(zip(operands, is_batched, strict=True))
        rank = max(len(each.shape) - flag for each, flag in pairs)
        return primitive(*[align_batch(each, rank) if flag else each for each, flag in pairs])

    def fold_constants(*operands: Value) -> Value | None:
        known = [each for each in operands if isinstance(each, Constant) and each.slot is None]
        has_half = any(tangent_dtype(each.dtype) != each.dtype for each in known)
        if len(known) < len(operands) or has_half or not folds:
            return simplify(*operands) if simplify else None
        shape, dtype = type_rule(*operands)
        with np.errstate(all="ignore"):
            found = function(*[np.full(1, each.number, each.dtype) for each in known])
            return constant(shape, dtype, found.astype(dtype).item())

    def example(dtype: DType) -> Example:
        shapes = enumerate(_EXAMPLE_SHAPES[: len(slopes)])
        return Example(
            [TensorType(s, MASK if n in masks else dtype) for n, s in shapes], {}, domain
        )

    linear = [place for place, slope in enumerate(slopes) if slope is LINEAR]
    example_dtypes = {"b": MASK, "i": np.dtype("i8"), "f": np.dtype("f8"), "c": np.dtype("c16")}
    primitive = ELEMENTWISE[name] = Elementwise(
        name=name,
        type_rule=type_rule,
        linear=linear,
        jvp=jvp,
        transpose=transpose or (scale if linear else None),
        batch=batch,
        simplify=fold_constants,
        examples=[example(example_dtypes[kind]) for kind in kinds],
        function=function,
        cuda=cuda,
        arity=len(slopes),
        kinds=kinds,
        masks=masks,
        work=work,
        commutes=commutes,
        is_step=is_step,
        is_common=is_common,
    )
    return primitive
