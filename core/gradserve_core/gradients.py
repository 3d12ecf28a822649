"""Defines the `OP_grad` methods once, for both clients and for the in-process functions."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from operator import itemgetter
from typing import Any, Generic, Literal, NamedTuple, TypeAlias, TypeVar, cast

from numpy.typing import ArrayLike

from gradserve_core.errors import InvalidArgumentError
from gradserve_core.indexing import index_lists
from gradserve_core.operands import as_arrays

AxisOption: TypeAlias = int | Sequence[int] | None
Ties: TypeAlias = Literal["split", "full"]
_PAIR = ("x_grad", "value_grad")

# The methods return an array or a pair of arrays, or else coroutines that give those.
Gradient = TypeVar("Gradient")
Pair = TypeVar("Pair")


class OpArguments(NamedTuple):
    """Holds the arguments of one call to an op.

    `into` has the destination arrays by name. `pick` turns the named gradients into the result.
    """

    op: str
    tensors: Mapping[str, Any]
    options: Mapping[str, object]
    into: Mapping[str, Any]
    pick: Callable[[Mapping[str, Any]], object]
    keep: bool


class Gradients(ABC, Generic[Gradient, Pair]):
    """Has one method for each op's gradient. A subclass says where they are computed.

    In reductions, `axis` of None or [] means all axes, as does `reduce_all`. `out_grad` may come
    with or without the reduced axes as axes of length 1, whatever `keepdim` says.

    `into` is an array for the gradient to be written to and returned in, instead of a new one. With
    `keep` it stays on the server, and a handle comes back.
    """

    @abstractmethod
    def _compute(self, task: OpArguments) -> Any: ...

    def _x_grad(
        self, op: str, into: Any, keep: bool, options: Mapping[str, object], **tensors: object
    ) -> Gradient:
        given = {} if into is None else {"x_grad": into}
        task = OpArguments(op, tensors, options, given, itemgetter("x_grad"), keep)
        return cast(Gradient, self._compute(task))

    def cumprod_grad(
        self,
        x: ArrayLike,
        out_grad: ArrayLike,
        *,
        axis: int | None = None,
        dim: int | None = None,
        exclusive: bool = False,
        reverse: bool = False,
        into: Any = None,
        keep: bool = False,
    ) -> Gradient:
        """The gradient of `cumprod(x, axis)`. Give `axis` or its synonym `dim`.

        `exclusive` leaves each element out of its own product; `reverse` multiplies from the far
        end.
        """
        options = {"axis": axis, "dim": dim, "exclusive": exclusive, "reverse": reverse}
        return self._x_grad("cumprod", into, keep, options, x=x, out_grad=out_grad)

    def sum_grad(
        self,
        out_grad: ArrayLike,
        *,
        x_shape: Sequence[int],
        axis: AxisOption = None,
        reduce_all: bool = False,
        keepdim: bool = False,
        into: Any = None,
        keep: bool = False,
    ) -> Gradient:
        """The gradient of `sum(x, axis)`, for an x of `x_shape`."""
        options = _axes(axis, reduce_all, keepdim)
        return self._x_grad("sum", into, keep, options | {"x_shape": x_shape}, out_grad=out_grad)

    def mean_grad(
        self,
        out_grad: ArrayLike,
        *,
        x_shape: Sequence[int],
        axis: AxisOption = None,
        reduce_all: bool = False,
        keepdim: bool = False,
        into: Any = None,
        keep: bool = False,
    ) -> Gradient:
        """The gradient of `mean(x, axis)`, for an x of `x_shape`."""
        options = _axes(axis, reduce_all, keepdim)
        return self._x_grad("mean", into, keep, options | {"x_shape": x_shape}, out_grad=out_grad)

    def prod_grad(
        self,
        x: ArrayLike,
        out_grad: ArrayLike,
        *,
        axis: AxisOption = None,
        reduce_all: bool = False,
        keepdim: bool = False,
        into: Any = None,
        keep: bool = False,
    ) -> Gradient:
        """The gradient of `prod(x, axis)`, zeros included."""
        options = _axes(axis, reduce_all, keepdim)
        return self._x_grad("prod", into, keep, options, x=x, out_grad=out_grad)

    def max_grad(
        self,
        x: ArrayLike,
        out_grad: ArrayLike,
        *,
        axis: AxisOption = None,
        reduce_all: bool = False,
        keepdim: bool = False,
        ties: Ties = "split",
        into: Any = None,
        keep: bool = False,
    ) -> Gradient:
        """The gradient of `max(x, axis)`. Equal maxima share it, or with "full" each get all."""
        options = _axes(axis, reduce_all, keepdim)
        return self._x_grad("max", into, keep, options | {"ties": ties}, x=x, out_grad=out_grad)

    def min_grad(
        self,
        x: ArrayLike,
        out_grad: ArrayLike,
        *,
        axis: AxisOption = None,
        reduce_all: bool = False,
        keepdim: bool = False,
        ties: Ties = "split",
        into: Any = None,
        keep: bool = False,
    ) -> Gradient:
        """The gradient of `min(x, axis)`. Equal minima share it, or with "full" each get all."""
        options = _axes(axis, reduce_all, keepdim)
        return self._x_grad("min", into, keep, options | {"ties": ties}, x=x, out_grad=out_grad)

    amax_grad = max_grad
    amin_grad = min_grad

    def logsumexp_grad(
        self,
        x: ArrayLike,
        out_grad: ArrayLike,
        *,
        axis: AxisOption = None,
        reduce_all: bool = False,
        keepdim: bool = False,
        into: Any = None,
        keep: bool = False,
    ) -> Gradient:
        """The gradient of `log(sum(exp(x), axis))`."""
        options = _axes(axis, reduce_all, keepdim)
        return self._x_grad("logsumexp", into, keep, options, x=x, out_grad=out_grad)

    def frobenius_norm_grad(
        self,
        x: ArrayLike,
        out_grad: ArrayLike,
        *,
        axis: AxisOption = None,
        reduce_all: bool = False,
        keepdim: bool = False,
        into: Any = None,
        keep: bool = False,
    ) -> Gradient:
        """The gradient of `sqrt(sum(x ** 2, axis))`."""
        options = _axes(axis, reduce_all, keepdim)
        return self._x_grad("frobenius_norm", into, keep, options, x=x, out_grad=out_grad)

    def p_norm_grad(
        self,
        x: ArrayLike,
        out_grad: ArrayLike,
        *,
        porder: float = 2.0,
        axis: AxisOption = -1,
        asvector: bool = False,
        keepdim: bool = False,
        epsilon: float = 0.0,
        ties: Ties = "split",
        into: Any = None,
        keep: bool = False,
    ) -> Gradient:
        """`out_grad * sign(x) * (|x| / (norm + epsilon)) ** (porder - 1)`.

        `asvector`, or an `axis` of None, means all axes. `ties` is for a `porder` of ±inf.
        """
        options = {"porder": porder, "axis": axis, "asvector": asvector, "keepdim": keepdim}
        return self._x_grad(
            "p_norm",
            into,
            keep,
            options | {"epsilon": epsilon, "ties": ties},
            x=x,
            out_grad=out_grad,
        )

    def topk_grad(
        self,
        indices: ArrayLike,
        out_grad: ArrayLike,
        *,
        x_shape: Sequence[int],
        axis: int = -1,
        into: Any = None,
        keep: bool = False,
    ) -> Gradient:
        """The gradient of top-k: `out_grad` at `indices` along `axis`, and 0 elsewhere."""
        options = {"x_shape": x_shape, "axis": axis}
        return self._x_grad("topk", into, keep, options, indices=indices, out_grad=out_grad)

    def set_value_grad(
        self,
        out_grad: ArrayLike,
        index: object,
        *,
        value_shape: Sequence[int] | None = None,
        wrt: Sequence[Literal["x", "value"]] | None = None,
        into: tuple[Any, Any] | None = None,
        keep: bool = False,
    ) -> Pair:
        """The gradients of `x[index] = value`, as `(x_grad, value_grad)`.

        `index` holds integers, slices, None and `...`, as in `np.s_[::2, None, 3]`. A gradient is
        None if `wrt` leaves it out, or for a constant value, which has no `value_shape`.
        """
        tensors = {"out_grad": out_grad}
        shaped: Any = out_grad if hasattr(out_grad, "shape") else as_arrays(tensors)["out_grad"]
        options = {
            **index_lists(index, tuple(shaped.shape)),
            "value_shape": value_shape,
            "wrt": wrt,
        }
        if into is not None and not (isinstance(into, tuple | list) and len(into) == len(_PAIR)):
            raise InvalidArgumentError(
                "into must be a pair: an array or None for each gradient", "into"
            )
        given = {name: a for name, a in zip(_PAIR, into or (), strict=False) if a is not None}
        return cast(
            Pair, self._compute(OpArguments("set_value", tensors, options, given, _pair, keep))
        )


def _axes(axis: AxisOption, reduce_all: bool, keepdim: bool) -> dict[str, object]:
    return {"axis": axis, "reduce_all": reduce_all, "keepdim": keepdim}


def _pair(gradients: Mapping[str, Any]) -> object:
    return tuple(map(gradients.get, _PAIR))
