"""Passes other libraries' ("foreign") CUDA tensors in and out through DLPack, with no copy."""

import sys
from collections.abc import Callable, Iterable, Mapping
from functools import cache
from typing import Any, Self

import numpy as np

from gradserve_core.errors import InvalidArgumentError
from gradserve_kernels.runtime.device import is_cupy
from gradserve_kernels.runtime.job import Array

DLPACK_CUDA = 2
# This maps the package of a tensor's type to its home: the module whose `from_dlpack` makes one.
_HOMES = {"torch": "torch", "jax": "jax.numpy", "jaxlib": "jax.numpy", "paddle": "paddle"}


class CallerStream:
    """Makes the GPU of the first foreign tensor current, and its stream too if it is PyTorch's.

    With no foreign tensor among the values, entering it does nothing.
    """

    def __init__(self, values: Iterable[object]) -> None:
        self._tensor: Any = next(filter(_is_foreign, values), None)
        self._home: Any = None if self._tensor is None else sys.modules.get(_home(self._tensor))
        self._entered: list[Any] = []

    def __enter__(self) -> Self:
        if self._tensor is not None:
            import cupy

            index = self._tensor.__dlpack_device__()[1]
            self._entered.append(cupy.cuda.Device(index).__enter__())
            # Only PyTorch exposes its stream. For the other libraries, DLPack orders their stream
            # and CuPy's, both on the way in and on the way out.
            if _home(self._tensor) == "torch":
                stream = _stream_at(self._home.cuda.current_stream(index).cuda_stream)
                self._entered.append(stream.__enter__())
        return self

    def __exit__(self, *exception: object) -> None:
        for context in reversed(self._entered):
            context.__exit__(*exception)

    def as_array(self, value: Any) -> Array:
        if self._tensor is None or not _is_foreign(value):
            return value if is_cupy(value) else np.asarray(value)
        if _home(value) == "paddle":
            value = value.detach()
        elif _home(value) == "torch":
            value = value.resolve_conj().resolve_neg()
            value = _Exported(value) if _home(self._tensor) == "torch" else value.detach()
        return sys.modules["cupy"].from_dlpack(value)

    def as_destination(self, value: Any) -> Any:
        if not _is_foreign(value):
            return value
        if _home(value) != "torch" or value.is_conj() or value.is_neg():
            raise InvalidArgumentError(
                "into must be a CuPy array or a plain PyTorch tensor", "into"
            )
        return self.as_array(value)

    def give_back(self, outputs: dict[str, Array], into: Mapping[str, Any]) -> dict[str, Any]:
        if self._home is None:
            return outputs
        return {n: into[n] if n in into else self._home.from_dlpack(a) for n, a in outputs.items()}


def _is_foreign(value: object) -> bool:
    if type(value) is np.ndarray or is_cupy(value) or not hasattr(value, "__dlpack_device__"):
        return False
    if _home(value) == "torch":
        return bool(value.is_cuda)  # type: ignore[attr-defined]
    return bool(value.__dlpack_device__()[0] == DLPACK_CUDA)


def as_buffer_callback(compute: Callable[..., list[Array]]) -> Callable[..., None]:
    """Adapts `compute` to JAX's `buffer_callback`, which lends a program's buffers and stream."""

    def callback(context: Any, results: list[Any], *buffers: Any) -> None:
        import cupy

        from gradserve_kernels.runtime.cuda.runtime import copy

        with cupy.cuda.Device(buffers[0].__dlpack_device__()[1]), _stream_at(context.stream):
            found = compute(*map(cupy.from_dlpack, buffers))
            for result, array in zip(results, found, strict=True):
                copy(cupy.from_dlpack(result), array)

    return callback


class _Exported:
    """Exports a PyTorch tensor that is already on the current stream.

    PyTorch's own `__dlpack__` takes ten times as long, to find that no wait is needed.
    """

    def __init__(self, tensor: Any) -> None:
        self._tensor = tensor

    def __dlpack_device__(self) -> tuple[int, int]:
        return DLPACK_CUDA, self._tensor.get_device()

    def __dlpack__(self, **options: object) -> Any:
        return sys.modules["torch"].to_dlpack(self._tensor)


class _Handle:
    def __init__(self, address: int) -> None:
        self._address = address

    def __cuda_stream__(self) -> tuple[int, int]:
        return 0, self._address


def _stream_at(address: int) -> Any:
    import cupy

    return cupy.cuda.Stream.from_external(_Handle(address)) if address else cupy.cuda.Stream.null


def _home(tensor: object) -> str:
    return _home_of(type(tensor))  # type: ignore[arg-type]


@cache
def _home_of(tensor_type: type) -> str:
    packages = (kind.__module__.partition(".")[0] for kind in tensor_type.__mro__)
    return next((_HOMES[package] for package in packages if package in _HOMES), "")
