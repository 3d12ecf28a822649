"""The step that joins tensors along a new axis."""

from collections.abc import Callable, Sequence

from gradserve_core.checks import check_axis, check_shape_option
from gradserve_core.errors import InvalidArgumentError
from gradserve_core.ir import Value, constant
from gradserve_core.primitives import index
from gradserve_core.steps.operands import promoted


def stack(x: Sequence[Value], axis: int = 0) -> Value:
    if len({part.shape for part in x}) != 1:
        raise InvalidArgumentError("x's shapes must all be the same", "x")
    parts, own = promoted(*x), x[0].shape
    axis = check_axis("axis", axis, len(own) + 1)
    shape = check_shape_option("x", [*own[:axis], len(parts), *own[axis:]])
    windows = [index.window_along(shape, axis, place) for place in range(len(parts))]
    return index.update(constant(shape, parts[0].dtype, 0), parts, windows, False)


STEPS: dict[str, Callable[..., Value]] = {"stack": stack}
