"""Presents a call to torch.compile and other tracers as two custom ops: forward and backward."""

import json
from collections.abc import Sequence
from functools import lru_cache
from typing import Any, NamedTuple

import torch
from torch.fx.experimental.symbolic_shapes import guard_scalar

from gradserve import registry
from gradserve.adapters import ops
from gradserve.adapters.calls import Call, Context, Types, picked, places_of
from gradserve.adapters.formulas import Places
from gradserve.adapters.functions import Function, Leaf, TracedFunction
from gradserve.adapters.skeletons import Skeleton
from gradserve.torch import eager
from gradserve.torch.tensors import TORCH, TORCH_DTYPES, first_on_gpu, natively, run, types_of


class _Kept:
    """Its attributes are traced functions, which a compiled program may use at any time.

    torch.compile can read an attribute of a global object with no guard on its other attributes.
    """


_kept = _Kept()
_DESCRIPTIONS = {kind.__name__: kind for kind in (Function, *ops.OPS)}


class _Recipe(NamedTuple):
    """An op's arguments can only be plain values, so it gets this as one string of JSON."""

    described: Any
    engine: int
    # These inputs need gradients.
    wanted: Places

    def resolved(self, inputs: Types) -> tuple[Call, Context]:
        call, context = self.described.resolved(TORCH, registry.find(self.engine), inputs)
        return call.before_backward(self.wanted, context), context

    @property
    def function_call(self) -> Call | None:
        """A traced function has its call without the inputs' shapes, which may be symbolic."""
        return self.resolved(())[0] if isinstance(self.described, Function) else None


def traced(source: int, arguments: Skeleton, leaves: tuple[Leaf, ...]) -> tuple[int, Skeleton]:
    """Returns the function's registry key, and its result's skeleton."""
    key = _trace_and_keep(source, _constant(arguments), _constant(leaves))
    return key, getattr(_kept, f"at_{key}").result


def apply(described: Any, engine: int, inputs: Sequence[Any]) -> Sequence[Any]:
    fields = tuple([getattr(described, name) for name in described.__match_args__])
    # torch.jit.trace compares its trace with one that it makes without gradients.
    wanted = () if torch.jit.is_tracing() else eager.needing_gradients(inputs)
    recipe = _to_recipe(type(described).__name__, _constant(fields), _constant(engine), wanted)
    outputs: Sequence[Any] = _forward_op(list(inputs), recipe)
    return outputs


def _constant(value: Any) -> Any:
    """Undoes torch.compile's turning a number into a symbol once it has seen the number change."""
    if not torch.compiler.is_compiling():
        return value
    if isinstance(value, int | float):
        return guard_scalar(value)
    if type(value) is list or type(value) is tuple:
        return type(value)([_constant(each) for each in value])
    if type(value) is dict:
        return {key: _constant(each) for key, each in value.items()}
    return value


def _keep_traced(source: int, arguments: Skeleton, leaves: tuple[Leaf, ...]) -> int:
    found = _trace(TORCH, source, arguments, leaves, is_compiling=True)
    setattr(_kept, f"at_{id(found)}", found)
    return id(found)


# After a break in its graph, torch.compile would otherwise go on to compile the tracer.
_trace = torch.compiler.disable(lambda *given, **options: TracedFunction(*given, **options))
_to_recipe = torch.compiler.assume_constant_result(lambda *fields: json.dumps(fields, default=int))
_trace_and_keep = torch.compiler.assume_constant_result(_keep_traced)


@lru_cache(maxsize=1024)
def _from_recipe(recipe: str) -> _Recipe:
    kind, fields, engine, wanted = json.loads(recipe)
    fields = [tuple(each) if isinstance(each, list) else each for each in fields]
    return _Recipe(_DESCRIPTIONS[kind](*fields), engine, tuple(wanted))


def _forward(inputs: list[Any], recipe: str) -> list[Any]:
    return run(*_from_recipe(recipe).resolved(types_of(inputs)), inputs)


def _fake_forward(inputs: list[Any], recipe: str) -> list[Any]:
    if call := (found := _from_recipe(recipe)).function_call:
        x = first_on_gpu(inputs)
        return [x.new_empty(shape, dtype=TORCH_DTYPES[dtype]) for shape, dtype in call.outputs]
    return natively(lambda framework, given: found.described.forward(framework, *given), inputs)


def _save(ctx: Any, inputs: tuple[Any, ...], output: list[Any]) -> None:
    """Saves the inputs, and the outputs that have no derivatives, such as topk's indices."""
    tensors, ctx.recipe = inputs
    described, engine, _ = found = _from_recipe(ctx.recipe)
    call = found.function_call
    # The recipe has only the keys of the client and the function, and the caller may drop those
    # objects before the backward.
    ctx.alive = [registry.find(key) for key in (engine, described.key if call else 0) if key]
    if not described.reads_inputs:
        tensors = [each.new_empty(()).expand(each.shape) for each in tensors]
    varying = call.varying if call else (0,)
    ctx.mark_non_differentiable(*(fixed := [x for n, x in enumerate(output) if n not in varying]))
    ctx.save_for_backward(*tensors, *fixed)
    ctx.set_materialize_grads(False)


def _differentiate(ctx: Any, seeds: list[Any]) -> tuple[Any, ...]:
    tensors, needs, seeded = list(ctx.saved_tensors), ctx.needs_input_grad[0], places_of(seeds)
    if not seeded:
        return [None] * len(needs), None
    given = tensors, list(picked(seeds, seeded)), list(needs), list(seeded), ctx.recipe
    # A backward that is recorded for a second one is never part of a compiled program.
    is_recorded = torch.is_grad_enabled()
    gradients = (
        eager.differentiably(*_pulling_back(*given)) if is_recorded else _backward_op(*given)
    )
    homes = [(x.device, x.dtype) for x in tensors[: len(needs)]]
    return eager.placed(gradients, places_of(needs), homes), None


def _pulling_back(
    tensors: list[Any], seeds: list[Any], needs: list[bool], seeded: list[int], recipe: str
) -> tuple[Call, Context, list[Any]]:
    """`tensors` are those that `_save` saved."""
    inputs, fixed = tensors[: len(needs)], iter(tensors[len(needs) :])
    call, context = _from_recipe(recipe).resolved(types_of(inputs))
    outputs = [None if n in call.varying else next(fixed) for n in range(len(call.outputs))]
    saved = call.saved(inputs, outputs)
    return call.vjp(places_of(needs), tuple(seeded)), context, [*saved, *seeds]


def _backward(tensors: list[Any], seeds: list[Any], needs: list[bool], *rest: Any) -> list[Any]:
    gradients = run(*_pulling_back(tensors, seeds, needs, *rest))
    homes = picked(tensors, places_of(needs))
    return [each.to(x.device) for each, x in zip(gradients, homes, strict=True)]


def _fake_backward(
    tensors: list[Any], seeds: list[Any], needs: list[bool], *rest: Any
) -> list[Any]:
    return [x.new_empty(x.shape) for x in picked(tensors, places_of(needs))]


def _custom_op(name: str, function: Any, arguments: str) -> Any:
    # A request, a check of indices or cuBLAS cannot be captured, so Inductor cuts its CUDA graphs.
    options = {"mutates_args": (), "tags": [torch.Tag.cudagraph_unsafe]}
    schema = f"({arguments}, str recipe) -> Tensor[]"
    return torch.library.custom_op(f"gradserve::{name}", function, schema=schema, **options)


_forward_op = _custom_op("forward", _forward, "Tensor[] inputs")
_forward_op.register_fake(_fake_forward)
_forward_op.register_autograd(_differentiate, setup_context=_save)
_backward_op = _custom_op(
    "backward", _backward, "Tensor[] tensors, Tensor[] seeds, bool[] needs, int[] seeded"
)
_backward_op.register_fake(_fake_backward)
