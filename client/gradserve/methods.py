"""The clients' methods, written once. Each describes a call, and the client carries it out."""

from abc import ABC, abstractmethod
from typing import Any, Generic, TypeVar, cast

from numpy.typing import ArrayLike

from gradserve.calls import Call, gradient_call, info_call

# What the methods return: the value itself, or for AsyncClient a coroutine of it.
Gradient = TypeVar("Gradient")
Info = TypeVar("Info")


class Methods(ABC, Generic[Gradient, Info]):
    @abstractmethod
    def _perform(self, call: Call) -> Any: ...

    def info(self) -> Info:
        """The server's version, device, ops and limits."""
        return cast(Info, self._perform(info_call()))

    def cumprod_grad(
        self,
        x: ArrayLike,
        out_grad: ArrayLike,
        *,
        axis: int | None = None,
        dim: int | None = None,
        exclusive: bool = False,
        reverse: bool = False,
    ) -> Gradient:
        """The gradient of `cumprod(x, axis)`. Give `axis` or its synonym `dim`.

        `exclusive` leaves each element out of its own product; `reverse` multiplies from the far
        end.
        """
        tensors = {"x": x, "out_grad": out_grad}
        return self._x_grad(
            "cumprod", tensors, axis=axis, dim=dim, exclusive=exclusive, reverse=reverse
        )

    def _x_grad(self, op: str, tensors: dict[str, ArrayLike], **options: object) -> Gradient:
        call = gradient_call(op, tensors, options, lambda gradients: gradients["x_grad"])
        return cast(Gradient, self._perform(call))
