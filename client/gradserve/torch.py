"""gradserve's gradients in PyTorch, as custom ops."""

import operator
from collections.abc import Callable, Sequence
from functools import wraps
from typing import Any

import numpy as np
import torch
from torch.autograd import forward_ad
from torch.fx.experimental.symbolic_shapes import guard_scalar

from gradserve.adapters import registry
from gradserve.adapters.backward import backward
from gradserve.adapters.forward import Framework
from gradserve.adapters.graphs import Function, with_slots
from gradserve.adapters.offload import OffloadBase
from gradserve.adapters.operation import SECOND_DERIVATIVE, Operation
from gradserve.clients import Client
from gradserve.handles import Handle
from gradserve_core.dtypes import BFLOAT16, NAMES, DType, unsupported_dtype

__all__ = ["Offload"]

_TORCH_DTYPES = {dtype: getattr(torch, name) for dtype, name in NAMES.items()}
_NUMPY_DTYPES = {theirs: ours for ours, theirs in _TORCH_DTYPES.items()}
# The fields of an Operation.
_FIELDS = (
    "str op, int engine, int[] axes, bool keepdim, bool exclusive, bool reverse, str ties, "
    "float porder, float epsilon, SymInt k, bool largest, SymInt[] packed_index, int graph"
)
# What a compiled program was traced with lasts as long as the program may.
_compiled_functions: list[Function] = []


class Offload(OffloadBase):
    __doc__ = OffloadBase.__doc__

    def function(self, function: Callable[..., Any]) -> Callable[..., Any]:
        @wraps(function)
        def offloaded(*arguments: Any) -> Any:
            tensors = [each for each in arguments if isinstance(each, torch.Tensor)]
            described = [_described(each) for each in arguments]
            if torch.compiler.is_compiling():
                key = _trace_for_good(function, *described)
            else:
                key = id(_traced := _trace(function, described))
            return self._apply(Operation("graph", self._engine, graph=key), *tensors)[0]

        return offloaded

    def _register(self, client: Client) -> None:
        _register_now(client)

    def _apply(self, operation: Operation, *inputs: Any) -> Sequence[Any]:
        # PyTorch would give a custom op's tangent as zeros.
        if any(forward_ad.unpack_dual(each).tangent is not None for each in inputs):
            raise NotImplementedError("gradserve has no forward-mode derivatives")
        outputs: Sequence[Any] = _forward_op(list(inputs), *operation)
        return outputs

    def _like(self, x: Any, value: Any) -> Any:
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


def _described(argument: Any) -> tuple[str, Any, Any]:
    """As constants, which torch.compile compiles anew for when they change."""
    if isinstance(argument, torch.Tensor):
        return "tensor", tuple(operator.index(size) for size in argument.shape), argument.dtype
    if isinstance(argument, Handle):
        _register_now(argument)
        return "handle", id(argument), None
    if torch.compiler.is_compiling() and isinstance(argument, int | float):
        return "other", guard_scalar(argument), None
    return "other", argument, None


def _trace(function: Callable[..., Any], described: Sequence[Any]) -> Function:
    arguments = [
        registry.find(value) if kind == "handle" else value for kind, value, _ in described
    ]
    outlines = [
        None if dtype is None else (shape, _numpy_dtype(dtype)) for _, shape, dtype in described
    ]
    return Function(function, with_slots(arguments, outlines))


def _keep_traced(function: Callable[..., Any], *described: Any) -> int:
    _compiled_functions.append(_trace(function, described))
    return id(_compiled_functions[-1])


def _index_as_written(self: Any, item: Any) -> Any:
    return (item,) if self.maketuple and not isinstance(item, tuple) else item


_trace_for_good = torch.compiler.assume_constant_result(_keep_traced)
_register_now = torch.compiler.assume_constant_result(lambda value: registry.register(value))
# Or torch.compile would stop at `np.s_[...]`, which is how set_value's index is written.
torch.compiler.substitute_in_graph(type(np.s_).__getitem__)(_index_as_written)


def _numpy_dtype(dtype: Any) -> DType:
    if dtype not in _NUMPY_DTYPES:
        raise unsupported_dtype("a tensor", str(dtype))
    return _NUMPY_DTYPES[dtype]


def _stays(tensor: Any, engine: int) -> bool:
    """The kernels take a CUDA tensor as it is."""
    return tensor.is_cuda and engine == registry.IN_PROCESS


def _exported(tensor: Any, engine: int) -> Any:
    if _stays(tensor, engine):
        return tensor
    if tensor.dtype == torch.bfloat16:
        return tensor.detach().resolve_neg().view(torch.int16).numpy(force=True).view(BFLOAT16)
    return tensor.numpy(force=True)


def _imported(array: Any, device: Any) -> Any:
    if not isinstance(array, np.ndarray):
        return array
    bits = torch.from_numpy(array.view(np.int16) if array.dtype == BFLOAT16 else array)
    return bits.view(_TORCH_DTYPES[array.dtype]).to(device)


def _forward(inputs: list[Any], *fields: Any) -> list[Any]:
    operation, x = Operation(*fields), inputs[0]
    if operation.op == "graph":
        tensors = [_exported(each, operation.engine) for each in inputs]
        out = registry.find(operation.graph).forward(registry.find(operation.engine), tensors)
        return [_imported(out, x.device)]
    if operation.op == "cumprod" and _stays(x, operation.engine) and x.is_floating_point():
        # These scans are several times as fast as PyTorch's.
        step = {"name": "y", "op": "cumprod", "x": "x", "axis": operation.axes[0]}
        step |= {"exclusive": operation.exclusive, "reverse": operation.reverse}
        request = {"inputs": {"x": x}, "steps": [step], "output": "y", "wrt": []}
        return [registry.find(operation.engine)._run_graph(request)["out"]]
    return _fake_forward(inputs, *fields)


def _fake_forward(inputs: list[Any], *fields: Any) -> list[Any]:
    operation = Operation(*fields)
    if operation.op == "graph":
        function = registry.find(operation.graph)
        return [inputs[0].new_empty(function.shape, dtype=_TORCH_DTYPES[function.dtype])]
    return [each.contiguous() for each in _Torch().forward(operation, inputs)]


def _save(ctx: Any, inputs: tuple[Any, ...], output: list[Any]) -> None:
    tensors, operation = inputs[0], Operation(*inputs[1:])
    ctx.operation = operation
    ctx.alive = [registry.find(key) for key in (operation.engine, operation.graph) if key]
    if not operation.reads_inputs:
        tensors = [each.new_empty(()).expand(each.shape) for each in tensors]
    ctx.save_for_backward(*tensors, *output[1:])


def _differentiate(ctx: Any, out_grads: list[Any]) -> tuple[Any, ...]:
    wanted = list(ctx.needs_input_grad[0])
    grads = iter(_backward_op(list(ctx.saved_tensors), out_grads[0], wanted, *ctx.operation))
    # An empty list of options counts as a list of tensors.
    others: list[Any] = [[] if each == [] else None for each in ctx.needs_input_grad[1:]]
    return [next(grads) if is_wanted else None for is_wanted in wanted], *others


def _backward(tensors: list[Any], out_grad: Any, wanted: list[bool], *fields: Any) -> list[Any]:
    operation, inputs = Operation(*fields), tensors[: len(wanted)]
    read = tensors if operation.reads_inputs else tensors[len(wanted) :]
    *saved, grad = (_exported(each, operation.engine) for each in (*read, out_grad))
    grads = backward(operation, [tuple(each.shape) for each in inputs], saved, grad, wanted)
    devices = [each.device for each, is_wanted in zip(inputs, wanted, strict=True) if is_wanted]
    return list(map(_imported, grads, devices))


def _fake_backward(
    tensors: list[Any], out_grad: Any, wanted: list[bool], *fields: Any
) -> list[Any]:
    return [
        x.new_empty(x.shape) for x, is_wanted in zip(tensors, wanted, strict=False) if is_wanted
    ]


def _refuse(ctx: Any, *grads: Any) -> None:
    raise NotImplementedError(SECOND_DERIVATIVE)


_forward_op = torch.library.custom_op(
    "gradserve::forward",
    _forward,
    mutates_args=(),
    schema=f"(Tensor[] inputs, {_FIELDS}) -> Tensor[]",
)
_forward_op.register_fake(_fake_forward)
_forward_op.register_autograd(_differentiate, setup_context=_save)
_backward_op = torch.library.custom_op(
    "gradserve::backward",
    _backward,
    mutates_args=(),
    schema=f"(Tensor[] tensors, Tensor out_grad, bool[] wanted, {_FIELDS}) -> Tensor[]",
)
_backward_op.register_fake(_fake_backward)
_backward_op.register_autograd(_refuse)
