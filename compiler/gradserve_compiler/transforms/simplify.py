"""Passes that keep a program's meaning, and make it cheaper or ready for lowering."""

from collections.abc import Container, Sequence
from typing import NamedTuple

from gradserve_compiler.transforms.jvp import definition_of
from gradserve_core.dtypes import MASK
from gradserve_core.ir import Equation, Primitive, Program, Value, closed, evaluate
from gradserve_core.primitives.index import SLICE, UPDATE, Window, take


def expand_definitions(program: Program, kept: Container[Primitive]) -> Program:
    """Replaces each primitive that is not among those kept with its definition."""

    def visit(equation: Equation, operands: list[Value]) -> Sequence[Value]:
        primitive, params = equation.primitive, equation.params
        if primitive.has_body:
            body = expand_definitions(params["body"], kept)
            return primitive.bind(operands, {**params, "body": body})
        if primitive in kept:
            return primitive.bind(operands, params)
        return evaluate(definition_of(equation, operands), operands, visit)

    return closed(lambda *arguments: evaluate(program, arguments, visit), program.inputs)


class _Writes(NamedTuple):
    """A run of writes into `root`, each at single places on the axes `cut`.

    Two such windows are either equal or disjoint, so a read finds its write in one look-up.
    """

    root: Value
    cut: tuple[int, ...]
    values: dict[Window, Value]

    def read(self, window: Window) -> Value:
        return self.values.get(window) or take(self.root, window)


def forward_writes(program: Program) -> Program:
    """Reads a row or an element from the value that was written there, and not from the tensor.

    A loop such as `out[t] = out[t - 1] * x[t]` then never waits for `out`, nor its gradient.
    """
    if not any(equation.primitive is UPDATE for equation in program.equations):
        return program
    latest: dict[Value, _Writes] = {}

    def visit(equation: Equation, operands: list[Value]) -> Sequence[Value]:
        primitive, params = equation.primitive, equation.params
        writes = latest.get(x := operands[0]) if primitive in (SLICE, UPDATE) else None
        if primitive is SLICE and writes and writes.cut == _cut(params["window"], x):
            return [writes.read(params["window"])]
        results = primitive.bind(operands, params)
        cuts = {_cut(each, x) for each in params["windows"]} if primitive is UPDATE else set()
        if len(cuts) == 1 and (cut := cuts.pop()):
            # The table is changed in place, so the older tensor gives it up.
            writes = latest.pop(x) if writes and writes.cut == cut else _Writes(x, cut, {})
            for window, value in zip(params["windows"], operands[1:], strict=True):
                if params["adds"]:
                    old = writes.read(window)
                    value = old | value if value.dtype == MASK else old + value
                writes.values[window] = value
            latest[results[0]] = writes
        return results

    return closed(lambda *arguments: evaluate(program, arguments, visit), program.inputs)


def _cut(window: Window, x: Value) -> tuple[int, ...]:
    """The axes on which the window has an integer. Empty unless it takes all of the other axes."""
    axes = tuple(axis for axis, entry in enumerate(window) if entry != range(x.shape[axis]))
    return axes if all(isinstance(window[axis], int) for axis in axes) else ()
