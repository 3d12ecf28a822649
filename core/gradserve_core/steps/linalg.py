"""Products and convolutions as steps."""

from typing import Literal

from gradserve_core.checks import check_choice
from gradserve_core.errors import InvalidArgumentError
from gradserve_core.ir import Value
from gradserve_core.primitives import linalg
from gradserve_core.primitives.convolution import CORRELATE, flipped
from gradserve_core.primitives.elementwise import widened
from gradserve_core.primitives.shape import reshape
from gradserve_core.steps.operands import check_broadcast, in_dtype, integers_as_int64, promoted


def matmul(x: Value, y: Value) -> Value:
    if not (x.shape and y.shape) or x.shape[-1] != y.shape[-2:][0]:
        raise InvalidArgumentError(f"shapes {list(x.shape)} and {list(y.shape)} do not multiply")
    x, y = promoted(x, y)
    stack = check_broadcast(x.shape[:-2], y.shape[:-2])
    shape = (*stack, *x.shape[-2:-1], *y.shape[-1:][: len(y.shape) - 1])
    left = reshape(x, (1, *x.shape)) if len(x.shape) == 1 else x
    right = reshape(y, (*y.shape, 1)) if len(y.shape) == 1 else y
    product = linalg.matmul(*(widened(integers_as_int64(each)) for each in (left, right)))
    return in_dtype(reshape(product, shape), x.dtype)


def convolve(x: Value, y: Value, mode: Literal["full", "same", "valid"] = "full") -> Value:
    if any(len(each.shape) != 1 or not each.size for each in (x, y)):
        detail = f"shapes {list(x.shape)} and {list(y.shape)} must have one axis, and not be empty"
        raise InvalidArgumentError(detail)
    x, y = promoted(x, y)
    signal, weights = (widened(integers_as_int64(each)) for each in (x, y))
    if signal.size < weights.size:
        signal, weights = weights, signal
    n, k = signal.size, weights.size
    places = {"full": (1 - k, n + k - 1), "same": (-(k // 2), n), "valid": (0, n - k + 1)}
    offset, length = places[check_choice("mode", mode, list(places))]
    return in_dtype(CORRELATE(signal, flipped(weights), offset=offset, length=length), x.dtype)


STEPS = {"matmul": matmul, "convolve": convolve}
