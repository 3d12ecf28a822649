"""Makes the plan of one request: reads its steps, and compiles their program to a schedule."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, Literal, NamedTuple

from gradserve_compiler.lowering.lower import LOWERINGS, lower
from gradserve_compiler.reading.literals import Literals
from gradserve_compiler.reading.reader import Origin
from gradserve_compiler.reading.requests import RequestReader
from gradserve_compiler.running import Schedule
from gradserve_compiler.transforms.maps import split_into_blocks
from gradserve_compiler.transforms.pruning import prune_loops
from gradserve_compiler.transforms.scatters import defer_scatters
from gradserve_compiler.transforms.simplify import expand_definitions, forward_writes
from gradserve_core.dtypes import Tensor
from gradserve_core.errors import TooLargeError, quote
from gradserve_core.ir import Program, Value, building, closed
from gradserve_kernels.runtime.job import Culprit

# Once it is differentiated, a program may have this many equations for each of its steps.
EQUATIONS_PER_STEP = 48
# A short request counts as this many steps for that, or as this share of the limit if that is more.
LEAST_STEPS, LEAST_SHARE = 1024, 128
UNROLLED = (
    "A Python loop is unrolled, so each of its turns adds steps. To trace the loop's body once, "
    "write it as `def step(carry, x): return new_carry, y`, and call "
    "`carry, ys = gradserve.functions.scan(step, init, xs)`"
)


class Plan(NamedTuple):
    schedule: Schedule
    heaviest_step: Culprit | None


class Request(NamedTuple):
    """All that a plan depends on beside the steps. `tensors` are by their fields."""

    route: Literal["graph", "run"]
    options: Mapping[str, Any]
    tensors: Mapping[str, Tensor]
    max_steps: float
    block_bytes: int

    def literals_of(self, steps: object) -> Literals:
        literals = Literals(steps)
        if literals.step_count > self.max_steps:
            detail = f"there are {literals.step_count:,} steps; the most is {self.max_steps:,}"
            raise TooLargeError(f"{detail}. {UNROLLED}", "steps")
        return literals

    def plan(
        self, steps: object, literals: Literals, compiler: Callable[..., Schedule] | None = None
    ) -> Plan:
        """`compiler` takes the place of `compile_program`."""
        reader = RequestReader({**self.options, "steps": steps}, literals)
        results: dict[str, Value] = {}

        def function(*values: Value) -> list[Value]:
            read = getattr(reader, self.route)
            results.update(read(dict(zip(self.tensors, values, strict=True))))
            return list(results.values())

        least = max(min(self.max_steps, LEAST_STEPS), self.max_steps / LEAST_SHARE)
        with building(EQUATIONS_PER_STEP * max(least, literals.step_count)):
            program = closed(function, self.tensors.values())
            names = list(self.tensors), list(results)
            schedule = (compiler or compile_program)(
                program, *names, self.block_bytes, reader.origins
            )
        origin = reader.origins.get(_heaviest(program)[1])
        return Plan(schedule, origin and _culprit(origin))


def compile_program(
    program: Program,
    inputs: Sequence[str],
    outputs: Sequence[str],
    block_bytes: int,
    origins: Mapping[int, Origin] = {},
) -> Schedule:
    """`inputs` and `outputs` name the buffers of the program's. `origins` are for errors."""
    return lower(simplified(program, block_bytes), inputs, outputs, origins)


def simplified(program: Program, block_bytes: int) -> Program:
    """The program in primitives that have kernels, without work that it does not need."""
    program = expand_definitions(split_into_blocks(program, block_bytes), LOWERINGS)
    return forward_writes(prune_loops(defer_scatters(program)))


def _heaviest(program: Program) -> tuple[int, int]:
    """The cost and the origin of its costliest equation.

    Of equals the first is taken, since that is where a broadcast blew up.
    """
    most, heaviest = 0, -1
    for primitive, operands, params, results, origin in program.equations:
        cost = max(each.size for each in (*operands, *results))
        if primitive.cost:
            cost += primitive.cost(*operands, **params)
        if primitive.has_body:
            cost, origin = _heaviest(params["body"])
            cost *= params["count"]
        if cost > most:
            most, heaviest = cost, origin
    return most, heaviest


def _culprit(step: Origin) -> Culprit:
    operands = " and ".join(str(list(each)) for each in step.operand_shapes) or "numbers"
    words = f"step, {quote(step.name)}, is the {step.op} of {operands}"
    return Culprit(step.field, f"{words}, with shape {list(step.shape)}")
