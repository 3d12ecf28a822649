"""Rules and examples that several primitives share."""

from collections.abc import Callable
from typing import Any

import numpy as np

from gradserve_core.dtypes import TensorType
from gradserve_core.ir import PRIMITIVES, Value


def floats(*shape: int) -> TensorType:
    return TensorType(shape, np.dtype("f8"))


def complexes(*shape: int) -> TensorType:
    return TensorType(shape, np.dtype("c16"))


def like_first(x: Value, *others: Value, **params: Any) -> TensorType:
    return TensorType(x.shape, x.dtype)


def flat(*arguments: Any, **params: Any) -> None:
    """The jvp rule of a primitive whose derivative is 0 wherever it has one."""


def batch_lanes(name: str) -> Callable[..., Value]:
    """The batching rule of a primitive that treats each lane along its `axis` or `axes` alone."""

    def rule(size: int, is_batched: list[bool], *operands: Value, **params: Any) -> Value:
        if "axis" in params:
            params["axis"] += 1
        if "axes" in params:
            params["axes"] = tuple(axis + 1 for axis in params["axes"])
        return PRIMITIVES[name](*with_batch(size, is_batched, operands), **params)

    return rule


def with_batch(size: int, is_batched: list[bool], operands: tuple[Value, ...]) -> list[Value]:
    """Gives the batch's axis to the operands that lack it."""
    return [
        each if flag else PRIMITIVES["broadcast"](each, shape=(size, *each.shape))
        for each, flag in zip(operands, is_batched, strict=True)
    ]


def transposed_by(name: str) -> Callable[..., list[Value]]:
    """The transpose rule of `f(x, t)`, which is linear in t, if that is `name(x, cotangent)`."""
    return lambda g, is_linear, x, t, **params: [PRIMITIVES[name](x, g, **params)]
