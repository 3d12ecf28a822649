"""Each op's backward, as one call of a client or of the kernels in process."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from gradserve import registry
from gradserve.adapters.operation import Operation
from gradserve_core.dtypes import Shape


def backward(
    operation: Operation,
    shapes: Sequence[Shape],
    saved: Sequence[Any],
    out_grad: Any,
    wanted: Sequence[bool],
    batch: Shape = (),
) -> list[Any]:
    """The gradients of the inputs that are `wanted`, whose own `shapes` are given.

    `saved` has the inputs if the operation reads them, and topk's indices. Those and `out_grad` may
    have a `batch` of leading axes, and then so do the gradients.
    """
    op, engine = operation.op, registry.find(operation.engine)
    if op == "graph":
        return list(registry.find(operation.graph).backward(engine, saved, out_grad, wanted, batch))
    method, x_shape = getattr(engine, f"{op}_grad"), (*batch, *shapes[0])
    axes = [len(batch) + axis for axis in operation.axes]
    if op == "set_value":
        return _of_assignment(method, operation.unpacked_index, shapes, out_grad, wanted, batch)
    options: dict[str, Any] = {"axis": axes[0] if op in ("cumprod", "topk") else axes}
    options |= {} if operation.reads_inputs else {"x_shape": x_shape}
    options |= {name: getattr(operation, name) for name in _OPTIONS.get(op, ())}
    return [method(*saved, out_grad, **options)]


_OPTIONS = {
    "cumprod": ("exclusive", "reverse"),
    "amax": ("ties",),
    "amin": ("ties",),
    "p_norm": ("porder", "epsilon", "ties"),
}


def _of_assignment(
    method: Any,
    index: tuple[Any, ...],
    shapes: Sequence[Shape],
    out_grad: Any,
    wanted: Sequence[bool],
    batch: Shape,
) -> list[Any]:
    # The value is padded to the window's rank, so that the batch's axes line up.
    rank = np.broadcast_to(False, shapes[0])[index].ndim
    padded = ((1,) * rank + tuple(shapes[1]))[len(shapes[1]) :]
    wrt = [name for name, is_wanted in zip(("x", "value"), wanted, strict=True) if is_wanted]
    whole = (*[slice(None)] * len(batch), *index)
    x_grad, value_grad = method(out_grad, whole, value_shape=(*batch, *padded), wrt=wrt)
    found = [] if x_grad is None else [x_grad]
    return found if value_grad is None else [*found, value_grad.reshape((*batch, *shapes[1]))]
