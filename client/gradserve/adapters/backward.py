"""Computes each op's backward with one call, to a client or to the kernels in this process."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from gradserve import registry
from gradserve.adapters.op_spec import OpSpec
from gradserve_core.dtypes import Shape


def backward(
    spec: OpSpec,
    shapes: Sequence[Shape],
    saved: Sequence[Any],
    out_grad: Any,
    wanted: Sequence[bool],
    batch: Shape = (),
) -> list[Any]:
    """Returns the gradients of the inputs that are `wanted`. `shapes` has every input's shape.

    `saved` has the inputs if the op reads them, and topk's indices. Those and `out_grad` may have a
    `batch` of leading axes, and then so do the gradients. `shapes` leaves the batch out.
    """
    op, engine = spec.op, registry.find(spec.engine)
    if op == "graph":
        return list(registry.find(spec.graph).backward(engine, saved, out_grad, wanted, batch))
    method, x_shape = getattr(engine, f"{op}_grad"), (*batch, *shapes[0])
    axes = [len(batch) + axis for axis in spec.axes]
    if op == "set_value":
        return _set_value_grads(method, spec.unpacked_index, shapes, out_grad, wanted, batch)
    options: dict[str, Any] = {"axis": axes[0] if op in ("cumprod", "topk") else axes}
    options |= {} if spec.reads_inputs else {"x_shape": x_shape}
    options |= {name: getattr(spec, name) for name in _OPTIONS.get(op, ())}
    return [method(*saved, out_grad, **options)]


_OPTIONS = {
    "cumprod": ("exclusive", "reverse"),
    "amax": ("ties",),
    "amin": ("ties",),
    "p_norm": ("porder", "epsilon", "ties"),
}


def _set_value_grads(
    method: Any,
    index: tuple[Any, ...],
    shapes: Sequence[Shape],
    out_grad: Any,
    wanted: Sequence[bool],
    batch: Shape,
) -> list[Any]:
    # The value is padded to the rank of `x[index]`, so that the batch's axes line up.
    rank = np.broadcast_to(False, shapes[0])[index].ndim
    padded = ((1,) * rank + tuple(shapes[1]))[len(shapes[1]) :]
    wrt = [name for name, is_wanted in zip(("x", "value"), wanted, strict=True) if is_wanted]
    batched_index = (*[slice(None)] * len(batch), *index)
    x_grad, value_grad = method(out_grad, batched_index, value_shape=(*batch, *padded), wrt=wrt)
    found = [] if x_grad is None else [x_grad]
    return found if value_grad is None else [*found, value_grad.reshape((*batch, *shapes[1]))]
