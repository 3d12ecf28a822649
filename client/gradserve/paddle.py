"""Brings gradserve's gradients to Paddle's eager mode."""

from collections.abc import Sequence
from typing import Any, NoReturn

import numpy as np
import paddle

from gradserve import registry
from gradserve.adapters.backward import backward
from gradserve.adapters.forward import Framework
from gradserve.adapters.offload import OffloadBase
from gradserve.adapters.op_spec import SECOND_DERIVATIVE, OpSpec
from gradserve_core.dtypes import BFLOAT16, NAMES, DType, has_gradient, unsupported_dtype

__all__ = ["Offload"]

# Of the unsigned integers, Paddle computes only with uint8.
_NUMPY_DTYPES = {
    getattr(paddle, name): dtype
    for dtype, name in NAMES.items()
    if dtype.kind != "u" or dtype.itemsize == 1
}


class Offload(OffloadBase):
    __doc__ = OffloadBase.__doc__

    def _dtype_name(self, value: Any) -> str:
        return str(value.dtype).removeprefix("paddle.") if isinstance(value, paddle.Tensor) else ""

    def _apply(self, spec: OpSpec, *inputs: Any) -> Sequence[Any]:
        if not paddle.in_dynamic_mode():
            raise NotImplementedError("gradserve works only in Paddle's eager mode")
        outputs: Sequence[Any] = _Offloaded.apply(_OpRunner(spec, inputs), *inputs)
        return outputs

    def _cast_like(self, x: Any, value: Any) -> Any:
        if isinstance(value, paddle.Tensor):
            return value.astype(x.dtype)
        return _imported(np.array(value, _numpy_dtype(x)), x.place)


class _Paddle(Framework):
    def reduce(self, op: str, x: Any, axes: Sequence[int], keepdim: bool) -> Any:
        return getattr(paddle, op)(x, list(axes), keepdim=keepdim)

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


class _OpRunner:
    """Runs one offloaded op's forward and backward, and keeps its client and graph alive."""

    def __init__(self, spec: OpSpec, inputs: Sequence[Any]) -> None:
        self.spec, self._engine = spec, registry.find(spec.engine)
        self._function = registry.find(spec.graph) if spec.graph else None
        self._shapes = [tuple(x.shape) for x in inputs]
        self.wanted = [not x.stop_gradient and has_gradient(_numpy_dtype(x)) for x in inputs]
        self._places = [x.place for x, wanted in zip(inputs, self.wanted, strict=True) if wanted]

    def forward(self, inputs: Sequence[Any]) -> list[Any]:
        if self._function is not None:
            out = self._function.forward(self._engine, list(map(self._exported, inputs)))
            return [_imported(out, inputs[0].place)]
        # Paddle's CPU kernels mostly lack the 16-bit floats.
        if (dtype := inputs[0].dtype) not in (paddle.float16, paddle.bfloat16):
            return _Paddle().forward(self.spec, inputs)
        out, *indices = _Paddle().forward(self.spec, [x.astype("float32") for x in inputs])
        return [out.astype(dtype), *indices]

    def backward(self, tensors: Sequence[Any]) -> list[Any]:
        *saved, out_grad = map(self._exported, tensors)
        grads = backward(self.spec, self._shapes, saved, out_grad, self.wanted)
        return list(map(_imported, grads, self._places))

    def _exported(self, tensor: Any) -> Any:
        """Converts a tensor for the engine. The in-process kernels take a CUDA tensor as it is.

        Paddle gives bfloat16 to NumPy as uint16, so the array is viewed in its true dtype.
        """
        if tensor.place.is_gpu_place() and self.spec.engine == registry.IN_PROCESS:
            return tensor
        return tensor.numpy().view(_numpy_dtype(tensor))


class _Offloaded(paddle.autograd.PyLayer):  # type: ignore[misc]
    @staticmethod
    def forward(ctx: Any, runner: _OpRunner, *inputs: Any) -> list[Any]:
        ctx.runner, outputs = runner, runner.forward(inputs)
        saved = inputs if runner.spec.reads_inputs else outputs[1:]
        ctx.save_for_backward(*saved)
        ctx.versions = [each.inplace_version for each in saved]
        ctx.mark_non_differentiable(*outputs[1:])
        return outputs

    @staticmethod
    def backward(ctx: Any, out_grad: Any, *others: Any) -> tuple[Any, ...]:
        # Paddle detects in-place changes for its own ops, but not for a PyLayer.
        if [each.inplace_version for each in ctx.saved_tensor()] != ctx.versions:
            raise RuntimeError("a tensor that this gradient needs was changed in place")
        grads = iter(_Gradient.apply(ctx.runner, *ctx.saved_tensor(), out_grad))
        return tuple(next(grads) if is_wanted else None for is_wanted in ctx.runner.wanted)


class _Gradient(paddle.autograd.PyLayer):  # type: ignore[misc]
    """Runs the backward as a layer, so that a second derivative raises an error.

    Otherwise Paddle would take the gradient for a constant.
    """

    @staticmethod
    def forward(ctx: Any, runner: _OpRunner, *tensors: Any) -> list[Any]:
        return runner.backward(tensors)

    @staticmethod
    def backward(ctx: Any, *grads: Any) -> NoReturn:
        raise NotImplementedError(SECOND_DERIVATIVE)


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
