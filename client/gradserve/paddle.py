"""Brings gradserve's derivatives to Paddle's eager mode."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import paddle

from gradserve import registry
from gradserve.adapters.calls import Call, Context, Description, picked, places_of
from gradserve.adapters.formulas import Places
from gradserve.adapters.framework import Framework
from gradserve.adapters.offload import OffloadBase
from gradserve_core.dtypes import (
    BFLOAT16,
    NAMES,
    DType,
    TensorType,
    has_gradient,
    unsupported_dtype,
)

__all__ = ["Offload"]

_ONLY_EAGER = "gradserve works only in Paddle's eager mode, and not in a static graph"
# Of the unsigned integers, Paddle computes only with uint8.
_NUMPY_DTYPES = {
    getattr(paddle, name): dtype
    for dtype, name in NAMES.items()
    if dtype.kind != "u" or dtype.itemsize == 1
}


class _Paddle(Framework):
    def reduce(self, name: str, x: Any, axes: Sequence[int], keepdim: bool) -> Any:
        return getattr(paddle, name)(x, list(axes), keepdim=keepdim)

    def norm(self, x: Any, order: float, axes: Sequence[int], keepdim: bool) -> Any:
        return paddle.linalg.vector_norm(
            x, order, axes[0] if len(axes) == 1 else list(axes), keepdim
        )

    def cumprod(self, x: Any, axis: int) -> Any:
        return paddle.cumprod(x, axis)

    def flip(self, x: Any, axes: Sequence[int]) -> Any:
        return paddle.flip(x, list(axes))

    def topk(self, x: Any, k: int, axis: int, largest: bool) -> Sequence[Any]:
        return list(paddle.topk(x, k, axis, largest))

    def assigned(self, x: Any, index: tuple[Any, ...], value: Any) -> Any:
        result = x.clone()
        result[index] = value
        return result


_PADDLE = _Paddle()


class Offload(OffloadBase):
    __doc__ = OffloadBase.__doc__
    _framework = _PADDLE

    def _dtype_name(self, value: Any) -> str:
        if isinstance(value, paddle.pir.Value):
            raise NotImplementedError(_ONLY_EAGER)
        return str(value.dtype).removeprefix("paddle.") if isinstance(value, paddle.Tensor) else ""

    def _apply(self, described: Description, *inputs: Any) -> Sequence[Any]:
        if not paddle.in_dynamic_mode():
            raise NotImplementedError(_ONLY_EAGER)
        types = tuple(TensorType(tuple(x.shape), _numpy_dtype(x)) for x in inputs)
        return _differentiably(
            *described.resolved(_PADDLE, registry.find(self._engine), types), inputs
        )

    def _cast(self, x: Any, dtype: Any) -> Any:
        return x.astype(dtype)

    def _cast_like(self, x: Any, value: Any) -> Any:
        if isinstance(value, paddle.Tensor):
            return value.astype(x.dtype)
        return _imported(np.array(value, _numpy_dtype(x)), x.place)


class _Application:
    """A call with its inputs, which Paddle passes on to a layer without looking into it."""

    def __init__(self, call: Call, context: Context, inputs: Sequence[Any], wanted: Places) -> None:
        self.call, self.context, self.inputs, self.wanted = call, context, inputs, wanted
        self.outputs: list[Any] = []


def _differentiably(call: Call, context: Context, inputs: Sequence[Any]) -> Sequence[Any]:
    needs = [not x.stop_gradient and has_gradient(_numpy_dtype(x)) for x in inputs]
    if not (paddle.is_grad_enabled() and call.varying and (wanted := places_of(needs))):
        with paddle.no_grad():
            return _run(call, context, inputs)
    # The layer gets one list of only the inputs that need gradients. In any other form, Paddle
    # fails if `paddle.grad` asks for only some of them.
    application = _Application(call.before_backward(wanted, context), context, inputs, wanted)
    varying = iter(_Layer.apply(application, list(picked(inputs, wanted))))
    return [next(varying) if n in call.varying else x for n, x in enumerate(application.outputs)]


class _Layer(paddle.autograd.PyLayer):  # type: ignore[misc]
    """Its backward applies this layer to another call, so that derivatives nest to any order."""

    @staticmethod
    def forward(ctx: Any, given: _Application, varying: list[Any]) -> list[Any]:
        call, ctx.context, ctx.wanted = given.call, given.context, given.wanted
        ctx.call, ctx.homes = call, [(x.place, x.dtype) for x in varying]
        given.outputs = _run(call, given.context, given.inputs)
        ctx.save_for_backward(*(saved := call.saved(given.inputs, given.outputs)))
        ctx.versions = [each.inplace_version for each in saved]
        ctx.set_materialize_grads(False)
        # Paddle would never free a layer that had an output without a derivative.
        return list(picked(given.outputs, call.varying))

    @staticmethod
    def backward(ctx: Any, *seeds: Any) -> tuple[Any, ...]:
        saved, seeded = ctx.saved_tensor(), picked(ctx.call.varying, places_of(seeds))
        # Paddle detects in-place changes for its own ops, but not for a PyLayer.
        if [each.inplace_version for each in saved] != ctx.versions:
            raise RuntimeError("a tensor that this gradient needs was changed in place")
        given = [*saved, *(each for each in seeds if each is not None)]
        gradients = _differentiably(ctx.call.vjp(ctx.wanted, seeded), ctx.context, given)
        return ([_moved(x, *home) for x, home in zip(gradients, ctx.homes, strict=True)],)


def _run(call: Call, context: Context, inputs: Sequence[Any]) -> list[Any]:
    if not call.is_native:
        place = next((x.place for x in inputs if x.place.is_gpu_place()), inputs[0].place)
        arrays = [_exported(each, context) for each in inputs]
        return [_imported(each, place) for each in call.compute(context, arrays)]
    # Paddle's CPU kernels mostly lack the 16-bit floats.
    if (dtype := inputs[0].dtype) not in (paddle.float16, paddle.bfloat16):
        return list(call.forward(_PADDLE, inputs))
    out, *indices = call.forward(_PADDLE, [x.astype("float32") for x in inputs])
    return [out.astype(dtype), *indices]


def _moved(tensor: Any, place: Any, dtype: Any) -> Any:
    tensor = tensor if tensor.dtype == dtype else tensor.astype(dtype)
    return tensor if tensor.place == place else tensor.to(place)


def _exported(tensor: Any, context: Context) -> Any:
    """Converts a tensor for the engine. The in-process kernels take a CUDA tensor as it is.

    Paddle gives bfloat16 to NumPy as uint16, so the array is viewed in its true dtype.
    """
    if tensor.place.is_gpu_place() and context.is_in_process:
        return tensor
    return tensor.numpy().view(_numpy_dtype(tensor))


def _numpy_dtype(tensor: Any) -> DType:
    if tensor.dtype not in _NUMPY_DTYPES:
        raise unsupported_dtype("a tensor", str(tensor.dtype))
    return _NUMPY_DTYPES[tensor.dtype]


def _imported(array: Any, place: Any) -> Any:
    if not isinstance(array, np.ndarray):
        return array
    return paddle.to_tensor(
        array.view(np.uint16) if array.dtype == BFLOAT16 else array, place=place
    )
