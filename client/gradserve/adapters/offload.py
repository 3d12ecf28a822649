"""The methods of `Offload`. They are plain enough for torch.compile to trace."""

import operator
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import Any

from gradserve import registry
from gradserve.adapters.graphs import Argument, Function, Source
from gradserve.adapters.operation import Operation, pack_index
from gradserve.clients import Client
from gradserve.handles import Handle
from gradserve_core.errors import InvalidArgumentError
from gradserve_core.gradients import AxisOption, Ties


class OffloadBase(ABC):
    """Each op runs its forward in the framework and its backward through gradserve.

    With no client the backward runs in this process, on the GPU for CUDA tensors. A pickled
    `Offload` holds its client's API key, so save a model's weights and not the whole model.
    """

    # What `axis=()` means to the framework.
    _no_axes_mean_all = True

    def __init__(self, client: Client | None = None) -> None:
        if not (client is None or isinstance(client, Client)):
            raise InvalidArgumentError("Offload takes a gradserve.Client, or nothing", "client")
        self._client, self._engine = client, registry.IN_PROCESS if client is None else id(client)

    def __reduce__(self) -> tuple[object, ...]:
        return type(self), (self._client,)

    @abstractmethod
    def _apply(self, operation: Operation, *inputs: Any) -> Sequence[Any]:
        """The operation's outputs, with its backward attached."""

    @abstractmethod
    def _like(self, x: Any, value: Any) -> Any:
        """A number or a tensor, in x's dtype and on its device."""

    @abstractmethod
    def _dtype_name(self, value: Any) -> str:
        """NumPy's name for it, or "" if the value is not the framework's tensor."""

    @abstractmethod
    def _as_int32(self, mask: Any) -> Any: ...

    def _traced(self, source: int, arguments: Sequence[Argument]) -> tuple[int, object]:
        """The function's key, and what keeps it alive."""
        return id(function := Function(source, arguments)), function

    def _tensor(self, x: Any) -> Any:
        if not self._dtype_name(x):
            detail = f"x must be the framework's tensor, not {type(x).__name__}"
            raise InvalidArgumentError(detail, "x")
        return x

    def _check_holds_no_tensor(self, value: Any) -> None:
        """One in a list would be read as a constant, and lose its gradient."""
        if isinstance(value, list | tuple | dict):
            for each in value.values() if isinstance(value, dict) else value:
                if self._dtype_name(each):
                    detail = "a list, tuple or dict holds tensors; stack them, or pass each alone"
                    raise InvalidArgumentError(detail)
                self._check_holds_no_tensor(each)

    def _described(self, argument: Any, keyword: str) -> Argument:
        if dtype := self._dtype_name(argument):
            shape = tuple(operator.index(size) for size in argument.shape)
            return Argument(shape, dtype, keyword=keyword)
        if isinstance(argument, Handle):
            return Argument(handle=id(argument), keyword=keyword)
        self._check_holds_no_tensor(argument)
        return Argument(keyword=keyword, value=argument)

    def _with_dtypes_settled(self, arguments: Sequence[Any]) -> Sequence[Any]:
        return arguments

    def function(self, function: Callable[..., Any]) -> Callable[..., Any]:
        """Makes a NumPy function, as `Client.grad` takes, one differentiable call.

        Its arguments are the framework's tensors, handles and constants. Both its forward and its
        backward are one request.
        """
        source = Source(function)

        def offloaded(*given: Any, **keywords: Any) -> Any:
            arguments = self._with_dtypes_settled([*given, *keywords.values()])
            names = [""] * len(given) + list(keywords)
            described = [self._described(*each) for each in zip(arguments, names, strict=True)]
            key, _alive = self._traced(id(source), described)
            pairs = [(a, b.dtype) for a, b in zip(arguments, described, strict=True) if b.dtype]
            tensors = [self._as_int32(a) if dtype == "bool" else a for a, dtype in pairs]
            return self._apply(Operation("graph", self._engine, graph=key), *tensors)[0]

        return offloaded

    def cumprod(
        self,
        x: Any,
        axis: int | None = None,
        *,
        dim: int | None = None,
        exclusive: bool = False,
        reverse: bool = False,
    ) -> Any:
        """Along `axis` or its synonym `dim`."""
        if (axis is None) == (dim is None):
            raise InvalidArgumentError("give either axis or its synonym dim", "axis")
        x = self._tensor(x)
        axes = _from_front(dim if axis is None else axis, x.ndim)
        operation = Operation("cumprod", self._engine, axes, exclusive=exclusive, reverse=reverse)
        return self._along_one_axis(operation, x)[0]

    def sum(self, x: Any, axis: AxisOption = None, *, keepdim: bool = False) -> Any:
        return self._reduce("sum", x, axis, keepdim)

    def mean(self, x: Any, axis: AxisOption = None, *, keepdim: bool = False) -> Any:
        return self._reduce("mean", x, axis, keepdim)

    def prod(self, x: Any, axis: AxisOption = None, *, keepdim: bool = False) -> Any:
        return self._reduce("prod", x, axis, keepdim)

    def max(
        self, x: Any, axis: AxisOption = None, *, keepdim: bool = False, ties: Ties = "split"
    ) -> Any:
        """The values alone."""
        return self._reduce("amax", x, axis, keepdim, ties=ties)

    def min(
        self, x: Any, axis: AxisOption = None, *, keepdim: bool = False, ties: Ties = "split"
    ) -> Any:
        """The values alone."""
        return self._reduce("amin", x, axis, keepdim, ties=ties)

    amax = max
    amin = min

    def logsumexp(self, x: Any, axis: AxisOption = None, *, keepdim: bool = False) -> Any:
        return self._reduce("logsumexp", x, axis, keepdim)

    def frobenius_norm(self, x: Any, axis: AxisOption = None, *, keepdim: bool = False) -> Any:
        return self._reduce("p_norm", x, axis, keepdim)

    def p_norm(
        self,
        x: Any,
        porder: float = 2.0,
        axis: AxisOption = -1,
        *,
        asvector: bool = False,
        keepdim: bool = False,
        epsilon: float = 0.0,
        ties: Ties = "split",
    ) -> Any:
        """`epsilon` changes only the gradient."""
        options = {"porder": float(porder), "epsilon": float(epsilon), "ties": ties}
        return self._reduce("p_norm", x, None if asvector else axis, keepdim, **options)

    def topk(
        self, x: Any, k: int, axis: int | None = -1, largest: bool = True, sorted: bool = True
    ) -> tuple[Any, Any]:
        """The values and their indices, always sorted."""
        x = self._tensor(x)
        axes = _from_front(-1 if axis is None else axis, x.ndim)
        operation = Operation("topk", self._engine, axes, k=k, largest=largest)
        values, indices = self._along_one_axis(operation, x)
        return values, indices

    def set_value(self, x: Any, index: object, value: Any) -> Any:
        """A copy of x with `x[index] = value` done. Write the index as in `np.s_[::2, 3]`."""
        x = self._tensor(x)
        self._check_holds_no_tensor(value)
        packed = pack_index(index) if x.ndim else pack_index(0) + pack_index(index)
        operation = Operation("set_value", self._engine, packed_index=packed)
        (out,) = self._apply(operation, x if x.ndim else x.reshape((1,)), self._like(x, value))
        return out if x.ndim else out.reshape(())

    def _along_one_axis(self, operation: Operation, x: Any) -> Sequence[Any]:
        if len(operation.axes) != 1:
            raise InvalidArgumentError(f"{operation.op} takes one axis", "axis")
        if x.ndim:
            return self._apply(operation, x)
        return [each.reshape(()) for each in self._apply(operation, x.reshape((1,)))]

    def _reduce(self, op: str, x: Any, axis: AxisOption, keepdim: bool, **options: Any) -> Any:
        x = self._tensor(x)
        if options.get("ties", "split") not in ("split", "full"):
            raise InvalidArgumentError('ties must be "split" or "full"', "ties")
        if op not in ("sum", "mean", "prod") and "complex" in self._dtype_name(x):
            raise InvalidArgumentError(f"{op} takes no complex numbers; take abs first", "x")
        axes = [] if axis is None else _from_front(axis, x.ndim)
        if not axes and (axis is None or self._no_axes_mean_all):
            axes = list(range(x.ndim))
        if not (axes and x.ndim):
            x, axes, keepdim = x.reshape((*x.shape, 1)), [x.ndim], False
        return self._apply(Operation(op, self._engine, axes, keepdim, **options), x)[0]


def _from_front(axis: Any, rank: int) -> list[int]:
    """A 0-d tensor has the one axis of shape [1]."""
    given, count = list(axis) if isinstance(axis, list | tuple | range) else [axis], rank or 1
    axes = [operator.index(each) % count for each in given]
    if not all(-count <= each < count for each in given) or len(set(axes)) < len(axes):
        detail = f"axis must be from {-count} to {count - 1}, with none twice, not {axis}"
        raise InvalidArgumentError(detail, "axis")
    return axes
