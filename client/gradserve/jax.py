"""Brings gradserve's derivatives to JAX, as one primitive whose rules bind it to other calls."""

from collections.abc import Callable, Sequence
from functools import partial
from importlib import import_module
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir

from gradserve import registry
from gradserve.adapters.calls import Call, Context, Description, picked, places_of, spread
from gradserve.adapters.framework import Framework
from gradserve.adapters.offload import OffloadBase
from gradserve_core.dtypes import (
    FLOATS,
    NAMES,
    DType,
    TensorType,
    has_gradient,
    unsupported_dtype,
    widest,
)

__all__ = ["Offload"]


class _Jax(Framework):
    index_dtype = np.dtype(np.int32)

    def reduce(self, name: str, x: Any, axes: Sequence[int], keepdim: bool) -> Any:
        function = getattr(jnp, name, None) or getattr(jax.nn, name)
        return function(x, tuple(axes), keepdims=keepdim)

    def norm(self, x: Any, order: float, axes: Sequence[int], keepdim: bool) -> Any:
        return jnp.linalg.vector_norm(x, axis=tuple(axes), keepdims=keepdim, ord=order)

    def cumprod(self, x: Any, axis: int) -> Any:
        return jnp.cumprod(x, axis)

    def flip(self, x: Any, axes: Sequence[int]) -> Any:
        return jnp.flip(x, tuple(axes))

    def topk(self, x: Any, k: int, axis: int, largest: bool) -> Sequence[Any]:
        keys = x if largest else -x if jnp.issubdtype(x.dtype, jnp.floating) else ~x
        indices = jnp.moveaxis(jax.lax.top_k(jnp.moveaxis(keys, axis, -1), k)[1], -1, axis)
        return jnp.take_along_axis(x, indices, axis), indices

    def assigned(self, x: Any, index: tuple[Any, ...], value: Any) -> Any:
        # NumPy raises here for an index that is out of range, which JAX would silently drop.
        np.broadcast_to(False, x.shape)[index]
        return x.at[index].set(value)

    def held_as(self, dtype: DType) -> DType:
        held: DType = jax.dtypes.canonicalize_dtype(dtype)
        return held

    def opened(self, node: Any) -> tuple[list[Any], Callable[[list[Any]], Any]] | None:
        items, structure = jax.tree.flatten(node, lambda each: each is not node)
        return None if jax.tree_util.treedef_is_leaf(structure) else (items, structure.unflatten)


_JAX = _Jax()


class Offload(OffloadBase):
    __doc__ = OffloadBase.__doc__
    _framework = _JAX
    _no_axes_mean_all = False
    # jit and grad make 0-d arrays of Python's numbers.
    _has_0d_arrays = False

    def _dtype_name(self, value: Any) -> str:
        return str(value.dtype.name) if isinstance(value, jax.Array) else ""

    def _tensor(self, x: Any) -> Any:
        return jnp.asarray(x)

    def _is_compiling(self) -> bool:
        # Under jit even a sum of constants is traced, and under grad or vmap alone it is not.
        return isinstance(jnp.add(0, 0), jax.core.Tracer)

    def _with_weak_types_resolved(self, leaves: list[Any]) -> list[Any]:
        """Casts the weak floats that jit makes of Python numbers, so that they widen no tensor."""
        floats = [each for each in leaves if each.dtype in FLOATS]
        strong = [each.dtype for each in floats if not getattr(each, "weak_type", False)]
        dtype = jax.dtypes.canonicalize_dtype(widest(strong))
        return [
            x.astype(dtype) if getattr(x, "weak_type", False) and x.dtype.kind == "f" else x
            for x in leaves
        ]

    def _apply(self, described: Description, *inputs: Any) -> Sequence[Any]:
        for each in inputs:
            if each.dtype not in NAMES:
                raise unsupported_dtype("a tensor", each.dtype.name)
        types = tuple(TensorType(each.shape, each.dtype) for each in inputs)
        return _bind(*described.resolved(_JAX, registry.find(self._engine), types), inputs)

    def _cast(self, x: Any, dtype: Any) -> Any:
        return x.astype(dtype)

    def _cast_like(self, x: Any, value: Any) -> Any:
        return jnp.asarray(value, jnp.result_type(x))


def _bind(call: Call, context: Context, inputs: Sequence[Any]) -> Sequence[Any]:
    """A compiled program holds the context, which keeps the client and the constants alive."""
    outputs: Sequence[Any] = _CALL.bind(*inputs, call=call, context=context)
    return outputs


def _eagerly(*inputs: Any, call: Call, context: Context) -> Sequence[Any]:
    arrays = [jnp.asarray(each) for each in inputs]
    if call.is_native:
        return call.forward(_JAX, arrays)
    # As in JAX's own ops, the outputs follow an input that is committed to a device.
    x = next((each for each in arrays if each.committed), arrays[0])
    device, *others = x.devices()
    if not (device.platform == "gpu" and context.is_in_process):
        arrays = list(map(np.asarray, arrays))
    home = device if x.committed and not others else None
    return [jax.device_put(each, home) for each in call.compute(context, arrays)]


def _in_a_program(is_on_gpu: bool, *inputs: Any, call: Call, context: Context) -> Sequence[Any]:
    if call.is_native:
        return call.forward(_JAX, inputs)
    results = [jax.ShapeDtypeStruct(*each) for each in call.outputs]
    if is_on_gpu and context.is_in_process:
        foreign = import_module("gradserve_kernels.foreign")
        on_gpu = foreign.as_buffer_callback(partial(call.compute, context))
        buffers = import_module("jax.experimental.buffer_callback")
        return list(buffers.buffer_callback(on_gpu, results)(*inputs))

    def on_host(*arrays: Any) -> list[Any]:
        return list(call.compute(context, list(map(np.asarray, arrays))))

    return list(jax.pure_callback(on_host, results, *inputs))


def _jvp(
    inputs: Sequence[Any], tangents: Sequence[Any], *, call: Call, context: Context
) -> tuple[Sequence[Any], list[Any]]:
    pairs = zip(tangents, call.inputs, strict=True)
    moving = places_of([type(t) is not ad.Zero and has_gradient(x.dtype) for t, x in pairs])
    count, call = len(call.outputs), call.before_backward(moving, context)
    outputs = _bind(call, context, inputs)
    pushed = [ad.Zero(jax.typeof(each).to_tangent_aval()) for each in outputs]
    if moving and call.varying:
        given = [*call.saved(inputs, outputs), *picked(tangents, moving)]
        linear = _bind(call.jvp(moving, call.varying), context, given)
        for place, tangent in zip(call.varying, linear, strict=True):
            pushed[place] = tangent
    return outputs[:count], pushed[:count]


def _transposed(seeds: Sequence[Any], *inputs: Any, call: Call, context: Context) -> list[Any]:
    linear = places_of([ad.is_undefined_primal(each) for each in inputs])
    if not (seeded := places_of([type(each) is not ad.Zero for each in seeds])):
        return [None] * len(inputs)
    known = [each for each in inputs if not ad.is_undefined_primal(each)]
    # JAX's cotangents are the conjugates of gradserve's gradients.
    given = [*known, *map(jnp.conj, picked(seeds, seeded))]
    gradients = _bind(call.transposed(linear, seeded), context, given)
    return spread(list(map(jnp.conj, gradients)), linear, len(inputs))


def _batched(
    inputs: Sequence[Any], axes: Sequence[int | None], *, call: Call, context: Context
) -> tuple[Sequence[Any], list[int]]:
    mapped, moved = places_of(axes), list(inputs)
    size = inputs[mapped[0]].shape[axes[mapped[0]]]
    for place, (x, axis) in enumerate(zip(inputs, axes, strict=True)):
        if axis is not None:
            moved[place] = jnp.moveaxis(x, axis, 0)
        elif call.is_native:
            moved[place] = jnp.broadcast_to(x, (size, *x.shape))
    return _bind(call.vmap(mapped, size), context, moved), [0] * len(call.outputs)


_CALL = Primitive("gradserve")
_CALL.multiple_results = True
_CALL.def_impl(_eagerly)
_CALL.def_abstract_eval(lambda *x, call, context: [jax.core.ShapedArray(*t) for t in call.outputs])
mlir.register_lowering(_CALL, mlir.lower_fun(partial(_in_a_program, False)))
mlir.register_lowering(_CALL, mlir.lower_fun(partial(_in_a_program, True)), platform="cuda")
ad.primitive_jvps[_CALL] = _jvp
ad.primitive_transposes[_CALL] = _transposed
batching.primitive_batchers[_CALL] = _batched
