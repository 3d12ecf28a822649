"""The steps that transform a function. Their results are named NAME.0, NAME.1 and so on."""

from collections.abc import Callable, Sequence
from typing import Protocol

from gradserve_compiler.transforms import derivatives
from gradserve_compiler.transforms import vmap as batching
from gradserve_compiler.transforms.draws import loop_with_draws_first
from gradserve_compiler.transforms.simplify import forward_writes
from gradserve_core.checks import check_flag, check_integer
from gradserve_core.dtypes import TensorType, has_gradient, promote
from gradserve_core.errors import InvalidArgumentError
from gradserve_core.ir import Program, Value, constant, evaluate, trace
from gradserve_core.ir.builder import MOST_ELEMENTS, check_room
from gradserve_core.steps.operands import Number, in_dtype

# The passes of a derivative build at least this many equations for each one of the function.
EQUATIONS_PER_DERIVATIVE = 10


class Function(Protocol):
    """Marks a step's function. On the wire it is a map of `inputs`, `steps` and `outputs`."""

    def __call__(self, *x: Value) -> Sequence[Value]: ...


def grad(function: Function, x: Sequence[Value]) -> list[Value]:
    """The gradient of the function's first output for each of x, and then its outputs."""
    program, arguments, varies = _differentiable(function, x)
    first, *others = program.outputs
    check_has_gradient("function", "its first output", first)
    if first.shape:
        detail = f"the function's first output has shape {list(first.shape)}, and must be 0-d"
        raise InvalidArgumentError(f"{detail}; sum it, or use vjp or jacobian", "function")
    outputs, seeds = evaluate(program, arguments), [constant((), first.dtype, 1)]
    return derivatives.pull_back(program, arguments, varies, seeds + [None] * len(others)) + outputs


def vjp(function: Function, x: Sequence[Value], out_grads: Sequence[Value] = ()) -> list[Value]:
    """The gradient for each of x, given those of the function's first outputs; then its outputs."""
    program, arguments, varies = _differentiable(function, x)
    given = _like("out_grads", out_grads, program.outputs[: len(out_grads)])
    seeds = [*given, *[None] * (len(program.outputs) - len(given))]
    outputs = evaluate(program, arguments)
    return derivatives.pull_back(program, arguments, varies, seeds) + outputs


def jvp(function: Function, x: Sequence[Value], tangents: Sequence[Value]) -> list[Value]:
    """The tangent of each of the function's outputs, and then its outputs."""
    program, arguments, varies = _differentiable(function, x)
    outputs, given = evaluate(program, arguments), _like("tangents", tangents, x)
    return derivatives.push_forward(program, arguments, varies, given) + outputs


def jacobian(function: Function, x: Sequence[Value]) -> list[Value]:
    """For each of the function's outputs, its Jacobian in each of x."""
    program, arguments, varies = _differentiable(function, x)
    for number, output in enumerate(program.outputs):
        check_has_gradient("function", f"its output {number}", output)
    return derivatives.jacobian(program, arguments, varies)


def hessian(function: Function, x: Sequence[Value]) -> list[Value]:
    """For each of the function's outputs, its second derivatives in each pair of x."""
    return jacobian(lambda *inner: jacobian(function, inner), x)


def hvp(function: Function, x: Sequence[Value], tangents: Sequence[Value]) -> list[Value]:
    """The Hessian of the function's first output times the tangents, as one part for each of x."""
    return jvp(lambda *inner: grad(function, inner)[: len(x)], x, tangents)[: len(x)]


def vmap(function: Function, x: Sequence[Value]) -> list[Value]:
    """The function's outputs for each row of x, stacked."""
    if len({each.shape[:1] for each in x}) > 1 or not x[0].shape:
        shapes = " and ".join(str(list(each.shape)) for each in x[:8])
        raise InvalidArgumentError(f"x's shapes, {shapes}, must have one first length", "x")
    program, shared = trace(function, [TensorType(each.shape[1:], each.dtype) for each in x])
    batch = batching.vmap(program, [True] * len(x) + [False] * len(shared), x[0].shape[0])
    return evaluate(batch, [*x, *shared])


def scan(
    function: Function,
    init: Sequence[Value] = (),
    x: Sequence[Value] = (),
    length: int | None = None,
    reverse: bool = False,
) -> list[Value]:
    """Runs the function on the carries, which start as `init`, and on each row of x.

    Its first outputs are the next carries. Gives the last carries, then its other outputs stacked.
    """
    lengths = {each.shape[0] if each.shape else -1 for each in x}
    lengths |= set() if length is None else {check_integer("length", length)}
    if len(lengths) != 1 or not 0 <= min(lengths) <= MOST_ELEMENTS:
        raise InvalidArgumentError(
            "`length`, or x's first axes, must give one number of turns", "x"
        )

    def turn(carried: list[Value], row: list[Value]) -> tuple[list[Value], list[Value]]:
        outputs = function(*carried, *row)
        if len(outputs) < len(carried):
            raise InvalidArgumentError("the function needs an output for each of init", "function")
        for number, (old, new) in enumerate(zip(carried, outputs, strict=False)):
            if old.shape != new.shape or promote(old.dtype, new.dtype) != old.dtype:
                found = " becomes ".join(f"{each.dtype}{list(each.shape)}" for each in (old, new))
                raise InvalidArgumentError(
                    f"init[{number}] must keep its type, but {found}", "init"
                )
        kept = [in_dtype(new, old.dtype) for old, new in zip(carried, outputs, strict=False)]
        return kept, list(outputs[len(carried) :])

    first, tables = ([in_dtype(each, each.dtype) for each in given] for given in (init, x))
    last, stacked = loop_with_draws_first(
        turn, first, tables, min(lengths), check_flag("reverse", reverse)
    )
    return last + stacked


def check_has_gradient(field: str, title: str, value: Value) -> None:
    if not has_gradient(value.dtype):
        raise InvalidArgumentError(f"{title} is {value.dtype} and has no gradient", field)


def _differentiable(
    function: Function, x: Sequence[Value]
) -> tuple[Program, list[Value], list[bool]]:
    """Its program, the arguments to call that with, and which of them are x."""
    for number, each in enumerate(x):
        check_has_gradient("x", f"x[{number}]", each)
    program, shared = trace(function, x)
    check_room(EQUATIONS_PER_DERIVATIVE * len(program.equations))
    arguments = [in_dtype(each, each.dtype) for each in x] + shared
    return forward_writes(program), arguments, [True] * len(x) + [False] * len(shared)


def _like(field: str, given: Sequence[Value], owners: Sequence[Value]) -> list[Value]:
    """Checks tangents or gradients against the values that they belong to. A number broadcasts."""
    if len(given) != len(owners):
        raise InvalidArgumentError(f"{field} has {len(given)} entries, not {len(owners)}", field)
    for number, (each, owner) in enumerate(zip(given, owners, strict=True)):
        check_has_gradient(field, f"the value that {field}[{number}] belongs to", owner)
        if each.shape != owner.shape and not isinstance(each, Number):
            detail = f"{field}[{number}] has shape {list(each.shape)}, not {list(owner.shape)}"
            raise InvalidArgumentError(detail, field)
        if each.dtype.kind == "c" and owner.dtype.kind != "c":
            raise InvalidArgumentError(f"{field}[{number}] is complex, but must be real", field)
    return list(given)


STEPS: dict[str, Callable[..., list[Value]]] = {
    step.__name__: step for step in (grad, vjp, jvp, jacobian, hessian, hvp, vmap, scan)
}
