"""Has a server send a loss's gradients with its value, so that the backward needs no request.

These gradients, for a seed of 1, are called its slopes.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np

from gradserve.adapters.calls import Call, Context, derived
from gradserve.adapters.formulas import Formula, Places
from gradserve_core.dtypes import TensorType, tangent_dtype

# A slope that has underflowed to 0, times a seed up to this, would still be a subnormal float32.
LARGEST_SEED = 2.0**22


class Loss(Call):
    """Its first output is a real number."""

    def before_backward(self, wanted: Places, context: Context) -> Call:
        # In this process a second call is cheap, and looking at the slopes would stall a GPU.
        return derived(_Sloped, self, wanted) if wanted and not context.is_in_process else self


class _Sloped(Call):
    """The slopes follow the loss's own outputs. They are saved, and have no derivatives."""

    def __init__(self, loss: Call, wanted: Places) -> None:
        # A 16-bit slope would underflow before a loss's scale had been applied to it.
        dtypes = {n: (loss.inputs[n].dtype, tangent_dtype(loss.inputs[n].dtype)) for n in wanted}
        slopes = [TensorType(loss.inputs[place].shape, dtypes[place][1]) for place in wanted]
        outputs = *loss.outputs, *slopes
        super().__init__(
            loss.inputs, outputs, lambda: loss.formula.with_slopes(dtypes), loss._is_prepared
        )
        self.varying, self._sloped = loss.varying, wanted

    def saved(self, inputs: Sequence[Any], outputs: Sequence[Any]) -> Sequence[Any]:
        return [*inputs, *outputs[-len(self._sloped) :]]

    def _of_saved(self, derivative: Formula) -> Formula:
        inputs, count = derivative.inputs, len(self.inputs)
        unread = [f"slope {place}" for place in self._sloped]
        return derivative._replace(inputs=[*inputs[:count], *unread, *inputs[count:]])

    def _vjp(self, wanted: Places, seeded: Places) -> Call:
        exact = super()._vjp(wanted, seeded)
        if seeded != (0,) or not set(wanted) <= set(self._sloped):
            return exact
        return _Scaled(exact, tuple(len(self.inputs) + self._sloped.index(n) for n in wanted), ())

    def _vmap(self, mapped: Places, size: int) -> Call:
        batch = super()._vmap(mapped, size)
        batch.varying = self.varying
        return batch


class _Scaled(Call):
    """Multiplies the slopes by the seed, which is the last input, unless that could lose digits.

    `slopes` has their places. `batches` has the mapped places of each vmap, from the outermost.
    """

    def __init__(self, exact: Call, slopes: Places, batches: tuple[Places, ...]) -> None:
        super().__init__(exact.inputs, exact.outputs, lambda: exact.formula, exact._is_prepared)
        self._slopes, self._batches = slopes, batches

    def compute(self, context: Context, arrays: Sequence[Any]) -> Sequence[Any]:
        seed, *slopes = [
            self._with_all_batches(arrays, n) for n in (len(arrays) - 1, *self._slopes)
        ]
        if not _can_be_scaled(slopes, seed := seed.astype(np.float64)):
            return super().compute(context, arrays)
        gradients = [np.empty(*each) for each in self.outputs]
        with np.errstate(all="ignore"):
            for slope, gradient in zip(slopes, gradients, strict=True):
                gradient[...] = slope * seed.reshape(seed.shape + (1,) * (slope.ndim - seed.ndim))
        return gradients

    def _with_all_batches(self, arrays: Sequence[Any], place: int) -> Any:
        lacking = [axis for axis, mapped in enumerate(self._batches) if place not in mapped]
        return np.expand_dims(arrays[place], lacking)

    def _vmap(self, mapped: Places, size: int) -> Call:
        return _Scaled(super()._vmap(mapped, size), self._slopes, (mapped, *self._batches))


def _can_be_scaled(slopes: Sequence[Any], seed: Any) -> bool:
    """A small seed could bring an infinite slope into range, and a large one a tiny slope."""
    if (seed == 1).all():
        return True
    largest = np.abs(seed).max()
    if not (largest <= LARGEST_SEED and all(np.isfinite(x).all() for x in slopes)):
        return False
    subnormal = ((x != 0) & (abs(x) < np.finfo(x.dtype).tiny) for x in slopes)
    return bool(largest <= 1) or not any(each.any() for each in subnormal)
