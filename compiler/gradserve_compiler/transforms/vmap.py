"""Batching: one program that does the work of a loop over a leading axis."""

from collections.abc import Sequence
from itertools import compress, zip_longest

from gradserve_core.dtypes import TensorType
from gradserve_core.ir import Equation, Program, Value, closed, evaluate
from gradserve_core.primitives.rules import with_batch


def vmap(
    program: Program, is_batched: Sequence[bool], size: int, is_out_batched: Sequence[bool] = ()
) -> Program:
    """The batched inputs and all outputs get an axis of that size in front.

    What depends on no batched input is still computed only once. `is_out_batched` may spare such
    outputs the axis.
    """
    batched = set(compress(program.inputs, is_batched))

    def visit(equation: Equation, operands: list[Value]) -> Sequence[Value]:
        primitive, params = equation.primitive, equation.params
        if not any(flags := [each in batched for each in equation.operands]):
            return primitive.bind(operands, params)
        batched.update(equation.results)
        found = primitive.batch(size, flags, *operands, **params)
        return list(found) if primitive.has_body else [found]

    def run_batch(*arguments: Value) -> list[Value]:
        outputs = evaluate(program, arguments, visit)
        pairs = zip_longest(program.outputs, is_out_batched, fillvalue=True)
        return with_batch(size, [x in batched or not flag for x, flag in pairs], tuple(outputs))

    types = [TensorType((size,) * (x in batched) + x.shape, x.dtype) for x in program.inputs]
    return closed(run_batch, types)
