"""Attaches a call to PyTorch's autograd and to torch.func."""

from collections.abc import Sequence
from typing import Any

import torch
from torch.autograd import forward_ad

from gradserve import registry
from gradserve.adapters.calls import Call, Context, Description, picked, places_of, spread
from gradserve.adapters.formulas import Places
from gradserve.torch.tensors import TORCH, run, types_of


def apply(described: Description, engine: int, inputs: Sequence[Any]) -> Sequence[Any]:
    call, context = described.resolved(TORCH, registry.find(engine), types_of(inputs))
    if not call.is_native:
        call = call.before_backward(needing_gradients(inputs), context)
    return differentiably(call, context, inputs)


def is_transforming() -> bool:
    """Returns whether forward mode or any of torch.func's transformations is active."""
    return bool(forward_ad._current_level >= 0 or torch._C._are_functorch_transforms_active())


def needing_gradients(inputs: Sequence[Any]) -> Places:
    return places_of([each.requires_grad for each in inputs]) if torch.is_grad_enabled() else ()


def differentiably(call: Call, context: Context, tensors: Sequence[Any]) -> Sequence[Any]:
    # When autograd is not recording, as in an ordinary backward, `apply` would only add time.
    if not ((is_transformed := is_transforming()) or torch.is_grad_enabled()):
        return run(call, context, tensors)
    outputs: Sequence[Any] = (_Call if is_transformed else _PlainCall).apply(
        call, context, *tensors
    )
    return outputs


def placed(gradients: Sequence[Any], wanted: Places, homes: Sequence[Any]) -> list[Any]:
    """Gives each input its gradient or None. `homes` has each one's device and dtype."""
    moved = [
        x if (x.device, x.dtype) == homes[place] else x.to(*homes[place])
        for x, place in zip(gradients, wanted, strict=True)
    ]
    return spread(moved, wanted, len(homes))


class _Call(torch.autograd.Function):  # type: ignore[misc]
    """Each rule applies this function to another call, so that derivatives nest to any order."""

    @staticmethod
    def forward(*arguments: Any) -> tuple[Any, ...]:
        return tuple(run(arguments[0], arguments[1], arguments[2:]))

    @staticmethod
    def setup_context(ctx: Any, arguments: tuple[Any, ...], outputs: tuple[Any, ...]) -> None:
        ctx.call, ctx.context, *inputs = arguments
        ctx.homes = [(each.device, each.dtype) for each in inputs]
        if len(varying := ctx.call.varying) < len(outputs):
            ctx.mark_non_differentiable(*[x for n, x in enumerate(outputs) if n not in varying])
        ctx.save_for_backward(*(saved := ctx.call.saved(inputs, outputs)))
        ctx.save_for_forward(*saved)
        ctx.set_materialize_grads(False)

    @staticmethod
    def backward(ctx: Any, *seeds: Any) -> tuple[Any, ...]:
        call, wanted, seeded = ctx.call, places_of(ctx.needs_input_grad[2:]), places_of(seeds)
        if not (wanted and seeded):
            return (None,) * len(ctx.needs_input_grad)
        given = [*ctx.saved_tensors, *picked(seeds, seeded)]
        gradients = differentiably(call.vjp(wanted, seeded), ctx.context, given)
        return None, None, *placed(gradients, wanted, ctx.homes)

    @staticmethod
    def jvp(ctx: Any, *tangents: Any) -> tuple[Any, ...]:
        # PyTorch's own ops would lose an outer level's tangents here, so none may be used.
        call, moving = ctx.call, places_of(tangents[2:])
        given = [*ctx.saved_tensors, *picked(tangents[2:], moving)]
        has_any = moving and call.varying
        pushed = _Call.apply(call.jvp(moving, call.varying), ctx.context, *given) if has_any else ()
        return tuple(spread(pushed, call.varying if has_any else (), len(call.outputs)))

    @staticmethod
    def vmap(info: Any, axes: tuple[int | None, ...], *arguments: Any) -> tuple[Any, int]:
        (call, context, *inputs), size = arguments, info.batch_size
        for place, (x, axis) in enumerate(zip(inputs, axes[2:], strict=True)):
            if axis is not None:
                inputs[place] = x.movedim(axis, 0)
            elif call.is_native:
                inputs[place] = x.expand(size, *x.shape)
        return _Call.apply(call.vmap(places_of(axes[2:]), size), context, *inputs), 0


class _PlainCall(torch.autograd.Function):  # type: ignore[misc]
    """This serves plain autograd. A separate `setup_context` makes each call much slower."""

    @staticmethod
    def forward(ctx: Any, *arguments: Any) -> tuple[Any, ...]:
        _Call.setup_context(ctx, arguments, outputs := _Call.forward(*arguments))
        return outputs

    backward = staticmethod(_Call.backward)
