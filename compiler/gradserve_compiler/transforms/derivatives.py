"""Derivatives of a program at given arguments, added to the program that is being built.

`varies` marks the arguments that they are taken in. A complex number's gradient is d/dRe + i d/dIm.
"""

from collections.abc import Iterable, Sequence
from itertools import accumulate, compress

from gradserve_compiler.transforms.jvp import jvp, tangent_type
from gradserve_compiler.transforms.maps import map_rows
from gradserve_compiler.transforms.transpose import transpose
from gradserve_compiler.transforms.zeros import keep_zeros_exact
from gradserve_core.dtypes import TensorType, promote, tangent_dtype
from gradserve_core.errors import InvalidArgumentError
from gradserve_core.ir import Program, Value, closed, constant, evaluate
from gradserve_core.primitives.elementwise import conjugated, convert, equal, keep
from gradserve_core.primitives.index import INDEX, take, window_along
from gradserve_core.primitives.scan import arange
from gradserve_core.primitives.shape import broadcast, moveaxis, reshape


def push_forward(
    program: Program, arguments: Sequence[Value], varies: Sequence[bool], tangents: Sequence[Value]
) -> list[Value]:
    """The outputs' tangents."""
    found = _apply(jvp(program, varies), arguments, _seeds(tangents, compress(arguments, varies)))
    return [convert(each, out.dtype) for each, out in zip(found, program.outputs, strict=True)]


def pull_back(
    program: Program,
    arguments: Sequence[Value],
    varies: Sequence[bool],
    out_grads: Sequence[Value | None],
) -> list[Value]:
    """The gradients of the arguments that vary. An output whose gradient is None adds nothing."""
    program = program.with_outputs(list(map(bool, out_grads)))
    seeds = [conjugated(each) for each in _seeds(filter(None, out_grads), program.outputs)]
    found = _apply(_reverse(program, varies), arguments, seeds)
    pairs = zip(found, compress(arguments, varies), strict=True)
    return [convert(conjugated(each), x.dtype) for each, x in pairs]


def jacobian(program: Program, arguments: Sequence[Value], varies: Sequence[bool]) -> list[Value]:
    """For each output in turn, a block for each argument that varies, of shape out + argument.

    It takes one pass for each element of the arguments or of the outputs, whichever have fewer.
    """
    inputs, outputs = list(compress(arguments, varies)), program.outputs
    needs_reverse, needs_forward = (any(x.dtype.kind == "c" for x in s) for s in (inputs, outputs))
    if needs_reverse and needs_forward:
        detail = "a Jacobian needs real arguments or real results; take real and imaginary parts"
        raise InvalidArgumentError(f"{detail} as separate arguments")
    is_cheaper_forward = sum(x.size for x in inputs) <= sum(out.size for out in outputs)
    if needs_forward or (is_cheaper_forward and not needs_reverse):
        columns = _on_basis(jvp(program, varies), arguments)
        blocks = [[moveaxis(each[n], 0, -1) for each in columns] for n in range(len(outputs))]
    else:
        rows = _on_basis(_reverse(program, varies), arguments)
        blocks = [[conjugated(each) for each in row] for row in rows]
    return [
        convert(reshape(block, out.shape + x.shape), promote(out.dtype, x.dtype))
        for out, row in zip(outputs, blocks, strict=True)
        for x, block in zip(inputs, row, strict=True)
    ]


def _reverse(program: Program, varies: Sequence[bool]) -> Program:
    return transpose(jvp(program, varies), [False] * len(varies) + [True] * sum(varies))


def _seeds(given: Iterable[Value], owners: Iterable[Value]) -> list[Value]:
    pairs = zip(given, owners, strict=True)
    return [broadcast(convert(each, tangent_dtype(x.dtype)), x.shape) for each, x in pairs]


def _apply(linear: Program, arguments: Sequence[Value], seeds: Sequence[Value]) -> list[Value]:
    exact = keep_zeros_exact(linear, [False] * len(arguments) + [True] * len(seeds))
    return evaluate(exact, [*arguments, *seeds])


def _on_basis(linear: Program, arguments: Sequence[Value]) -> list[list[Value]]:
    """For each linear input, the outputs for a 1 in each of its elements, stacked in front."""
    seeds, fixed = linear.inputs[len(arguments) :], len(arguments)
    *starts, count = accumulate([seed.size for seed in seeds], initial=0)
    ones = [constant((), seed.dtype, 1) for seed in seeds]
    if len(seeds) == count == 1:
        found = _apply(linear, arguments, _seeds(ones, seeds))
        return [[reshape(each, (1, *each.shape)) for each in found]]

    def one_row(place: Value, *given: Value) -> list[Value]:
        # A selection, so that the other elements add exactly 0, whatever their slopes are.
        units = [
            keep(one, equal(reshape(arange(seed.size), seed.shape), place - start))
            for one, seed, start in zip(given[fixed:], seeds, starts, strict=True)
        ]
        return evaluate(linear, [*given[:fixed], *units])

    body = closed(one_row, [TensorType((), INDEX), *arguments, *map(tangent_type, ones)])
    body = keep_zeros_exact(body, [False] * (1 + fixed) + [True] * len(ones))
    mapped, summed = (True, *[False] * (fixed + len(ones))), (False,) * len(body.outputs)
    found = list(map_rows(body, [arange(count), *arguments, *ones], count, mapped, summed))
    return [
        [take(each, window_along(each.shape, 0, range(start, start + seed.size))) for each in found]
        for seed, start in zip(seeds, starts, strict=True)
    ]
