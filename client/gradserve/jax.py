"""Brings gradserve's gradients to JAX, as custom VJPs."""

from collections.abc import Callable, Sequence
from functools import partial
from importlib import import_module
from typing import Any, NoReturn

import jax
import jax.numpy as jnp
import numpy as np

from gradserve import registry
from gradserve.adapters.backward import backward
from gradserve.adapters.forward import Framework
from gradserve.adapters.graphs import Argument
from gradserve.adapters.offload import OffloadBase
from gradserve.adapters.op_spec import SECOND_DERIVATIVE, OpSpec
from gradserve.handles import Handle
from gradserve_core.dtypes import Shape, widest

__all__ = ["Offload"]


class Offload(OffloadBase):
    __doc__ = OffloadBase.__doc__
    _no_axes_mean_all = False

    def _dtype_name(self, value: Any) -> str:
        return str(value.dtype.name) if isinstance(value, jax.Array) else ""

    def _tensor(self, x: Any) -> Any:
        return jnp.asarray(x)

    def _described(self, argument: Any, keyword: str) -> Argument:
        # jit and grad make 0-d arrays of Python's numbers, which never change in place.
        return super()._described(argument, keyword)._replace(is_array=False)

    def _with_weak_types_resolved(self, arguments: Sequence[Any]) -> Sequence[Any]:
        """Casts the weak floats that jit makes of Python numbers, so that they widen no tensor."""
        floats = [
            a for a in arguments if isinstance(a, jax.Array | Handle) and a.dtype.kind in "fV"
        ]
        strong = [a.dtype for a in floats if not getattr(a, "weak_type", False)]
        dtype = jax.dtypes.canonicalize_dtype(widest(strong))
        return [
            a.astype(dtype) if getattr(a, "weak_type", False) and a.dtype.kind == "f" else a
            for a in arguments
        ]

    def _apply(self, spec: OpSpec, *inputs: Any) -> Sequence[Any]:
        rules = _CustomVjp(spec, [jax.ShapeDtypeStruct(each.shape, each.dtype) for each in inputs])
        differentiable = jax.custom_vjp(rules.forward)
        differentiable.defvjp(rules.forward_and_save, rules.backward, symbolic_zeros=True)
        outputs: Sequence[Any] = differentiable(*inputs)
        return outputs

    def _cast_like(self, x: Any, value: Any) -> Any:
        return jnp.asarray(value, jnp.result_type(x))


class _Jax(Framework):
    def reduce(self, op: str, x: Any, axes: Sequence[int], keepdim: bool) -> Any:
        return getattr(jax.nn if op == "logsumexp" else jnp, op)(x, tuple(axes), keepdims=keepdim)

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


class _CustomVjp:
    """The forward and backward rules of one offloaded op.

    A compiled program holds this through its callbacks, which keeps the client and the graph alive.
    """

    def __init__(self, spec: OpSpec, inputs: Sequence[Any]) -> None:
        self._spec, self._inputs = spec, inputs
        self._engine = registry.find(spec.engine)
        self._function = registry.find(spec.graph) if spec.graph else None

    def forward(self, *inputs: Any) -> list[Any]:
        if self._function is None:
            return _Jax().forward(self._spec, inputs)
        dtype = jax.dtypes.canonicalize_dtype(self._function.dtype)
        return self._call_outside_jax(
            self._run_forward, [jax.ShapeDtypeStruct(self._function.shape, dtype)], *inputs
        )

    def forward_and_save(self, *primals: Any) -> tuple[list[Any], Any]:
        inputs = [each.value for each in primals]
        outputs = self.forward(*inputs)
        saved = inputs if self._spec.reads_inputs else outputs[1:]
        # Which inputs need gradients is saved in the tree's structure, since leaves are traced.
        return outputs, (saved, [() if each.perturbed else None for each in primals])

    def backward(self, residuals: Any, out_grads: list[Any]) -> tuple[Any, ...]:
        (saved, marks), out_grad = residuals, out_grads[0]
        pairs = zip(marks, self._inputs, strict=True)
        wanted = [mark is not None and jnp.issubdtype(x.dtype, jnp.inexact) for mark, x in pairs]
        if isinstance(out_grad, jax.custom_derivatives.SymbolicZero) or not any(wanted):
            return (None,) * len(wanted)
        results = [x for x, is_wanted in zip(self._inputs, wanted, strict=True) if is_wanted]
        # JAX's cotangents are the conjugates of the server's gradients.
        grads = self._call_outside_jax(
            partial(self._run_backward, wanted), results, *saved, out_grad.conj()
        )
        conjugates = (grad.conj() for grad in grads)
        return tuple(next(conjugates) if is_wanted else None for is_wanted in wanted)

    def _run_forward(self, batch: Shape, *tensors: Any) -> list[Any]:
        assert self._function is not None
        return [self._function.forward(self._engine, tensors, batch)]

    def _run_backward(self, wanted: list[bool], batch: Shape, *tensors: Any) -> list[Any]:
        shapes = [each.shape for each in self._inputs]
        return backward(self._spec, shapes, tensors[:-1], tensors[-1], wanted, batch)

    def _call_outside_jax(
        self, run: Callable[..., list[Any]], results: list[Any], *arrays: Any
    ) -> list[Any]:
        """Calls `run` on concrete arrays, through a callback if JAX is tracing.

        Under vmap every array gets the batch's axes in front, so that it is still one call.
        """
        rank = arrays[0].ndim

        def compute(*tensors: Any) -> list[Any]:
            found = run(tuple(tensors[0].shape[: tensors[0].ndim - rank]), *tensors)
            return [a.astype(b.dtype, copy=False) for a, b in zip(found, results, strict=True)]

        stays_on_gpu = self._spec.engine == registry.IN_PROCESS and jax.default_backend() == "gpu"
        # Concrete arrays skip the callback, since JAX would compile and keep a program for each.
        if not any(isinstance(each, jax.core.Tracer) for each in arrays):
            return list(
                map(jnp.asarray, compute(*(arrays if stays_on_gpu else map(np.asarray, arrays))))
            )
        if stays_on_gpu:
            on_gpu = import_module("gradserve_kernels.foreign").as_buffer_callback(compute)
            buffers = import_module("jax.experimental.buffer_callback")
            callback = buffers.buffer_callback(on_gpu, results, vmap_method="broadcast_all")
        else:
            callback = partial(
                jax.pure_callback,
                lambda *tensors: compute(*map(np.asarray, tensors)),
                results,
                vmap_method="broadcast_all",
            )
        first_order_only = jax.custom_jvp(lambda *given: callback(*given))
        first_order_only.defjvp(_refuse_second_derivative)
        return list(first_order_only(*arrays))


def _refuse_second_derivative(primals: Any, tangents: Any) -> NoReturn:
    raise NotImplementedError(SECOND_DERIVATIVE)
