"""The methods that every framework's `Offload` has. They are simple enough for torch.compile."""

import operator
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import Any

from gradserve import registry
from gradserve.adapters.graphs import Argument, Function, Source
from gradserve.adapters.op_spec import OpSpec, pack_index
from gradserve.clients import Client
from gradserve.handles import Handle
from gradserve_core.errors import InvalidArgumentError
from gradserve_core.gradients import AxisOption, Ties


class OffloadBase(ABC):
    """Each op runs its forward in the framework and its backward through gradserve.

    With no client the backward runs in this process, on the GPU for CUDA tensors. A pickled
    `Offload` holds its client's API key, so save a model's weights and not the model object.
    """

    # This says whether the framework reads `axis=()` as all axes, or as none.
    _no_axes_mean_all = True

    def __init__(self, client: Client | None = None) -> None:
        if not (client is None or isinstance(client, Client)):
            raise InvalidArgumentError("Offload takes a gradserve.Client, or nothing", "client")
        self._client, self._engine = client, registry.IN_PROCESS if client is None else id(client)

    def __reduce__(self) -> tuple[object, ...]:
        return type(self), (self._client,)

    @abstractmethod
    def _apply(self, spec: OpSpec, *inputs: Any) -> Sequence[Any]:
        """Runs the op's forward, and returns its outputs with the backward attached."""

    @abstractmethod
    def _cast_like(self, x: Any, value: Any) -> Any:
        """Converts a number or a tensor to a tensor with x's dtype, on x's device."""

    @abstractmethod
    def _dtype_name(self, value: Any) -> str:
        """Returns NumPy's name for a tensor's dtype, or "" if it is not the framework's tensor."""

    def _traced(self, source: int, arguments: Sequence[Argument]) -> tuple[int, object]:
        """Traces a function. Returns its registry key, and an object that keeps it alive."""
        return id(function := Function(source, arguments)), function

    def _tensor(self, x: Any) -> Any:
        if not self._dtype_name(x):
            detail = f"x must be the framework's tensor, not {type(x).__name__}"
            raise InvalidArgumentError(detail, "x")
        return x

    def _check_holds_no_tensor(self, value: Any) -> None:
        """Refuses a tensor in a container, where it would be a constant and lose its gradient."""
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

    def _with_weak_types_resolved(self, arguments: Sequence[Any]) -> Sequence[Any]:
        return arguments

    def function(self, function: Callable[..., Any]) -> Callable[..., Any]:
        """Turns a NumPy function, such as `Client.grad` takes, into one differentiable call.

        Its arguments are the framework's tensors, handles and constants. Its forward and its
        backward are one request each.
        """
        source = Source(function)

        def offloaded(*given: Any, **keywords: Any) -> Any:
            arguments = self._with_weak_types_resolved([*given, *keywords.values()])
            names = [""] * len(given) + list(keywords)
            described = [self._described(*each) for each in zip(arguments, names, strict=True)]
            key, _alive = self._traced(id(source), described)
            tensors = [a for a, b in zip(arguments, described, strict=True) if b.dtype]
            return self._apply(OpSpec("graph", self._engine, graph=key), *tensors)[0]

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
        """Returns the cumulative product along `axis`, or along its synonym `dim`."""
        if (axis is None) == (dim is None):
            raise InvalidArgumentError("give either axis or its synonym dim", "axis")
        x = self._tensor(x)
        axes = _normalized_axes(dim if axis is None else axis, x.ndim)
        spec = OpSpec("cumprod", self._engine, axes, exclusive=exclusive, reverse=reverse)
        return self._along_one_axis(spec, x)[0]

    def sum(self, x: Any, axis: AxisOption = None, *, keepdim: bool = False) -> Any:
        return self._reduce("sum", x, axis, keepdim)

    def mean(self, x: Any, axis: AxisOption = None, *, keepdim: bool = False) -> Any:
        return self._reduce("mean", x, axis, keepdim)

    def prod(self, x: Any, axis: AxisOption = None, *, keepdim: bool = False) -> Any:
        return self._reduce("prod", x, axis, keepdim)

    def max(
        self, x: Any, axis: AxisOption = None, *, keepdim: bool = False, ties: Ties = "split"
    ) -> Any:
        """Returns the largest values, without their indices."""
        return self._reduce("amax", x, axis, keepdim, ties=ties)

    def min(
        self, x: Any, axis: AxisOption = None, *, keepdim: bool = False, ties: Ties = "split"
    ) -> Any:
        """Returns the smallest values, without their indices."""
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
        """Returns the norm of order `porder`. `epsilon` changes only the gradient."""
        options = {"porder": float(porder), "epsilon": float(epsilon), "ties": ties}
        return self._reduce("p_norm", x, None if asvector else axis, keepdim, **options)

    def topk(
        self, x: Any, k: int, axis: int | None = -1, largest: bool = True, sorted: bool = True
    ) -> tuple[Any, Any]:
        """Returns the values and their indices. They are always sorted, whatever `sorted` is."""
        x = self._tensor(x)
        axes = _normalized_axes(-1 if axis is None else axis, x.ndim)
        spec = OpSpec("topk", self._engine, axes, k=k, largest=largest)
        values, indices = self._along_one_axis(spec, x)
        return values, indices

    def set_value(self, x: Any, index: object, value: Any) -> Any:
        """Returns a copy of x after `x[index] = value`. Write the index as in `np.s_[::2, 3]`."""
        x = self._tensor(x)
        self._check_holds_no_tensor(value)
        packed = pack_index(index) if x.ndim else pack_index(0) + pack_index(index)
        spec = OpSpec("set_value", self._engine, packed_index=packed)
        (out,) = self._apply(spec, x if x.ndim else x.reshape((1,)), self._cast_like(x, value))
        return out if x.ndim else out.reshape(())

    def _along_one_axis(self, spec: OpSpec, x: Any) -> Sequence[Any]:
        if len(spec.axes) != 1:
            raise InvalidArgumentError(f"{spec.op} takes one axis", "axis")
        if x.ndim:
            return self._apply(spec, x)
        return [each.reshape(()) for each in self._apply(spec, x.reshape((1,)))]

    def _reduce(self, op: str, x: Any, axis: AxisOption, keepdim: bool, **options: Any) -> Any:
        x = self._tensor(x)
        if options.get("ties", "split") not in ("split", "full"):
            raise InvalidArgumentError('ties must be "split" or "full"', "ties")
        if op not in ("sum", "mean", "prod") and "complex" in self._dtype_name(x):
            raise InvalidArgumentError(f"{op} takes no complex numbers; take abs first", "x")
        axes = [] if axis is None else _normalized_axes(axis, x.ndim)
        if not axes and (axis is None or self._no_axes_mean_all):
            axes = list(range(x.ndim))
        if not (axes and x.ndim):
            x, axes, keepdim = x.reshape((*x.shape, 1)), [x.ndim], False
        return self._apply(OpSpec(op, self._engine, axes, keepdim, **options), x)[0]


def _normalized_axes(axis: Any, rank: int) -> list[int]:
    """Checks the axes and makes them non-negative. A 0-d tensor counts as having shape [1]."""
    given, count = list(axis) if isinstance(axis, list | tuple | range) else [axis], rank or 1
    axes = [operator.index(each) % count for each in given]
    if not all(-count <= each < count for each in given) or len(set(axes)) < len(axes):
        detail = f"axis must be from {-count} to {count - 1}, with none twice, not {axis}"
        raise InvalidArgumentError(detail, "axis")
    return axes
