"""Brings gradserve's gradients to PyTorch, as custom ops."""

import json
from collections.abc import Sequence
from functools import lru_cache
from typing import Any

import numpy as np
import torch
from torch.autograd import forward_ad
from torch.fx.experimental.symbolic_shapes import guard_scalar

from gradserve import registry
from gradserve.adapters.backward import backward
from gradserve.adapters.forward import Framework
from gradserve.adapters.graphs import Argument, Function
from gradserve.adapters.offload import OffloadBase
from gradserve.adapters.op_spec import SECOND_DERIVATIVE, OpSpec
from gradserve_core.dtypes import BFLOAT16, NAMES

__all__ = ["Offload"]

_TORCH_DTYPES = {dtype: getattr(torch, name) for dtype, name in NAMES.items()}
# Traced functions are kept for good, since a compiled program may use them at any time.
_compiled_functions: list[Function] = []


class Offload(OffloadBase):
    __doc__ = OffloadBase.__doc__

    def _traced(self, source: int, arguments: Sequence[Argument]) -> tuple[int, object]:
        if not torch.compiler.is_compiling():
            return super()._traced(source, arguments)
        return _trace_and_keep(source, *[(*a[:-1], _constant(a.value)) for a in arguments]), None

    def _dtype_name(self, value: Any) -> str:
        return str(value.dtype).removeprefix("torch.") if isinstance(value, torch.Tensor) else ""

    def _apply(self, spec: OpSpec, *inputs: Any) -> Sequence[Any]:
        # PyTorch would give a custom op's tangent as zeros.
        if any(forward_ad.unpack_dual(each).tangent is not None for each in inputs):
            raise NotImplementedError("gradserve has no forward-mode derivatives")
        outputs: Sequence[Any] = _forward_op(list(inputs), _to_recipe(*map(_constant, spec)))
        return outputs

    def _cast_like(self, x: Any, value: Any) -> Any:
        return torch.as_tensor(value, dtype=x.dtype, device=x.device)


class _Torch(Framework):
    def reduce(self, op: str, x: Any, axes: Sequence[int], keepdim: bool) -> Any:
        if op != "prod":
            return getattr(torch, op)(x, list(axes), keepdim)
        for axis in sorted(axes, reverse=True):
            x = x.prod(axis, keepdim)
        return x

    def norm(self, x: Any, order: float, axes: Sequence[int], keepdim: bool) -> Any:
        return torch.linalg.vector_norm(x, order, list(axes), keepdim)

    def cumprod(self, x: Any, axis: int) -> Any:
        return x.cumprod(axis)

    def flip(self, x: Any, axes: Sequence[int]) -> Any:
        return x.flip(list(axes))

    def topk(self, x: Any, k: int, axis: int, largest: bool) -> Sequence[Any]:
        return list(x.topk(k, axis, largest))

    def assigned(self, x: Any, index: tuple[Any, ...], value: Any) -> Any:
        result = x.clone()
        result[index] = value
        return result


def _constant(value: Any) -> Any:
    """Undoes torch.compile's turning a number into a symbol once it has seen the number change."""
    if not torch.compiler.is_compiling():
        return value
    if isinstance(value, list):
        return [_constant(each) for each in value]
    return guard_scalar(value) if isinstance(value, int | float) else value


@lru_cache(maxsize=1024)
def _from_recipe(recipe: str) -> OpSpec:
    return OpSpec(*json.loads(recipe))


def _keep_traced(source: int, *arguments: Any) -> int:
    _compiled_functions.append(Function(source, [Argument(*each) for each in arguments]))
    return id(_compiled_functions[-1])


def _index_as_written(self: Any, item: Any) -> Any:
    return (item,) if self.maketuple and not isinstance(item, tuple) else item


# Each argument of a custom op costs time on every call, so an `OpSpec` is passed as one JSON
# string, the recipe.
_to_recipe = torch.compiler.assume_constant_result(lambda *fields: json.dumps(fields, default=int))
_trace_and_keep = torch.compiler.assume_constant_result(_keep_traced)
# Without this, torch.compile would stop at `np.s_[...]`, the way to write set_value's index.
torch.compiler.substitute_in_graph(type(np.s_).__getitem__)(_index_as_written)


def _stays_on_gpu(tensor: Any, engine: int) -> bool:
    """Returns whether the tensor needs no copy. The in-process kernels take CUDA tensors."""
    return tensor.is_cuda and engine == registry.IN_PROCESS


def _exported(tensor: Any, engine: int) -> Any:
    if _stays_on_gpu(tensor, engine):
        return tensor
    if tensor.dtype == torch.bfloat16:
        return tensor.detach().resolve_neg().view(torch.int16).numpy(force=True).view(BFLOAT16)
    return tensor.numpy(force=True)


def _imported(array: Any, device: Any) -> Any:
    if not isinstance(array, np.ndarray):
        return array
    bits = torch.from_numpy(array.view(np.int16) if array.dtype == BFLOAT16 else array)
    return bits.view(_TORCH_DTYPES[array.dtype]).to(device)


def _forward(inputs: list[Any], recipe: str) -> list[Any]:
    spec, x = _from_recipe(recipe), inputs[0]
    if spec.op == "graph":
        tensors = [_exported(each, spec.engine) for each in inputs]
        out = registry.find(spec.graph).forward(registry.find(spec.engine), tensors)
        return [_imported(out, x.device)]
    if spec.op == "cumprod" and _stays_on_gpu(x, spec.engine) and x.is_floating_point():
        # gradserve's scans are several times as fast as PyTorch's.
        step = {"name": "y", "op": "cumprod", "x": "x", "axis": spec.axes[0]}
        step |= {"exclusive": spec.exclusive, "reverse": spec.reverse}
        request = {"inputs": {"x": x}, "steps": [step], "output": "y", "wrt": []}
        return [registry.find(spec.engine)._run_graph(request)["out"]]
    return _fake_forward(inputs, recipe)


def _fake_forward(inputs: list[Any], recipe: str) -> list[Any]:
    """Gives torch.compile the outputs' types. For most single ops it is the real forward too."""
    spec = _from_recipe(recipe)
    if spec.op == "graph":
        function = registry.find(spec.graph)
        return [inputs[0].new_empty(function.shape, dtype=_TORCH_DTYPES[function.dtype])]
    # The backward needs out_grad in x's dtype.
    with torch.autocast(inputs[0].device.type, enabled=False):
        return [each.contiguous() for each in _Torch().forward(spec, inputs)]


def _save(ctx: Any, inputs: tuple[Any, ...], output: list[Any]) -> None:
    tensors, ctx.recipe = inputs
    spec = _from_recipe(ctx.recipe)
    # The recipe has only the keys of the client and the graph, and the caller may drop those
    # objects before the backward.
    ctx.alive = [registry.find(key) for key in (spec.engine, spec.graph) if key]
    if not spec.reads_inputs:
        tensors = [each.new_empty(()).expand(each.shape) for each in tensors]
    ctx.save_for_backward(*tensors, *output[1:])


def _differentiate(ctx: Any, out_grads: list[Any]) -> tuple[Any, ...]:
    wanted = list(ctx.needs_input_grad[0])
    grads = iter(_backward_op(list(ctx.saved_tensors), out_grads[0], wanted, ctx.recipe))
    return [next(grads) if is_wanted else None for is_wanted in wanted], None


def _backward(tensors: list[Any], out_grad: Any, wanted: list[bool], recipe: str) -> list[Any]:
    spec, inputs = _from_recipe(recipe), tensors[: len(wanted)]
    read = tensors if spec.reads_inputs else tensors[len(wanted) :]
    *saved, grad = (_exported(each, spec.engine) for each in (*read, out_grad))
    grads = backward(spec, [tuple(each.shape) for each in inputs], saved, grad, wanted)
    devices = [each.device for each, is_wanted in zip(inputs, wanted, strict=True) if is_wanted]
    return list(map(_imported, grads, devices))


def _fake_backward(tensors: list[Any], out_grad: Any, wanted: list[bool], recipe: str) -> list[Any]:
    return [
        x.new_empty(x.shape) for x, is_wanted in zip(tensors, wanted, strict=False) if is_wanted
    ]


def _refuse_second_derivative(ctx: Any, *grads: Any) -> None:
    raise NotImplementedError(SECOND_DERIVATIVE)


_forward_op = torch.library.custom_op(
    "gradserve::forward",
    _forward,
    mutates_args=(),
    schema="(Tensor[] inputs, str recipe) -> Tensor[]",
)
_forward_op.register_fake(_fake_forward)
_forward_op.register_autograd(_differentiate, setup_context=_save)
_backward_op = torch.library.custom_op(
    "gradserve::backward",
    _backward,
    mutates_args=(),
    schema="(Tensor[] tensors, Tensor out_grad, bool[] wanted, str recipe) -> Tensor[]",
)
_backward_op.register_fake(_fake_backward)
_backward_op.register_autograd(_refuse_second_derivative)
