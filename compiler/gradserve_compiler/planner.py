"""Plans requests, and keeps the plans."""

import copy
import math
from collections.abc import Callable, Mapping, Sequence
from threading import Lock
from typing import Any, NamedTuple, Self

import msgspec
from cachetools import LRUCache

from gradserve_compiler import running
from gradserve_compiler.lowering.lower import LOWERINGS, lower
from gradserve_compiler.reading.literals import Literals
from gradserve_compiler.reading.reader import Origin
from gradserve_compiler.reading.requests import INPUTS, RequestReader
from gradserve_compiler.transforms.loops import MAP, split_into_blocks
from gradserve_compiler.transforms.simplify import expand_definitions, forward_writes
from gradserve_core.checks import check_flag, wrong
from gradserve_core.dtypes import Tensor
from gradserve_core.errors import TooLargeError, quote
from gradserve_core.ir import Program, Value, building, closed
from gradserve_core.options import pack_options
from gradserve_kernels.runtime.job import Culprit, Job

# The plans that are kept may have this many kernel calls and kilobytes of requests between them.
MOST_CACHED = 50_000
# Once it is differentiated, a program may have this many equations for each step of the limit.
EQUATIONS_PER_STEP = 48
# A step has three operands at most, and a request needs no more inputs or outputs than that.
TENSORS_PER_STEP = 3
# The most memory for one block of a Jacobian's columns. More would not be faster.
BLOCK_BYTES = 2**30


class NotPlannedError(Exception):
    """The request has no plan yet, and this planner makes none."""


class _Plan(NamedTuple):
    schedule: running.Schedule
    heaviest_step: Culprit | None
    weight: int


class Planner:
    """`graph` and `run` take a request's arguments, and give its job. Any thread may call them."""

    def __init__(self, max_steps: float = math.inf, block_bytes: int = BLOCK_BYTES) -> None:
        self._max_steps, self._block_bytes = max_steps, block_bytes
        self._plans: LRUCache[object, _Plan] = LRUCache(MOST_CACHED, lambda plan: plan.weight)
        self._lock, self._may_plan = Lock(), True

    def without_planning(self) -> Self:
        """Shares this one's plans, but raises NotPlannedError where it would make a new one."""
        quick = copy.copy(self)
        quick._may_plan = False
        return quick

    def graph(
        self,
        inputs: Mapping[str, Tensor],
        steps: Sequence[Mapping[str, Any]],
        output: str,
        wrt: Sequence[str],
        out_grad: Tensor | None = None,
        return_out: bool = True,
    ) -> Job:
        """Runs `steps` on `inputs`, and gives `output` and its gradients for the inputs in `wrt`.

        A step has a `name`, an `op`, and operands that are earlier names or numbers. `out_grad` is
        needed unless the output is 0-d or `wrt` is empty.
        """
        tensors = _by_field(inputs) | ({} if out_grad is None else {"out_grad": out_grad})
        options = {"output": output, "wrt": wrt, "return_out": check_flag("return_out", return_out)}
        return self._job(RequestReader.graph, tensors, steps, options)

    def run(
        self,
        inputs: Mapping[str, Tensor],
        steps: Sequence[Mapping[str, Any]],
        outputs: Sequence[str] | Mapping[str, str],
    ) -> Job:
        """Runs `steps` on `inputs`, and gives the values that `outputs` names.

        `outputs` is a list of names, or a map from the reply's keys to names. The steps grad, vjp,
        jvp, jacobian, hessian, hvp and vmap hold a `function` of further steps, and may be nested.
        """
        given: Any = outputs
        if isinstance(given, list) and all(isinstance(name, str) for name in given):
            given = dict(zip(given, given, strict=True))
        if not isinstance(given, dict) or not all(isinstance(key, str) for key in given):
            raise wrong("outputs", "a list of names, or a map of them", outputs)
        if len(given) > (most := TENSORS_PER_STEP * self._max_steps):
            raise TooLargeError(
                f"there are {len(given):,} outputs; the most is {most:,}", "outputs"
            )
        return self._job(RequestReader.run, _by_field(inputs), steps, {"outputs": given})

    def _job(
        self,
        read: Callable[[RequestReader, Mapping[str, Value]], dict[str, Value]],
        tensors: Mapping[str, Tensor],
        steps: object,
        options: Mapping[str, object],
    ) -> Job:
        literals = Literals(steps)
        if literals.step_count > self._max_steps:
            detail = f"there are {literals.step_count:,} steps; the most is {self._max_steps:,}"
            raise TooLargeError(detail, "steps")
        pattern = pack_options({"steps": literals.pattern, **options})
        key = (pattern, *[(field, each.shape, each.dtype) for field, each in tensors.items()])
        with self._lock:
            plan = self._plans.get(key)
        if plan is None:
            if not self._may_plan:
                raise NotPlannedError
            # As the server would have decoded them, so that a tuple is a list in process too.
            request = msgspec.msgpack.decode(pack_options({"steps": steps, **options}))
            plan = self._plan(read, RequestReader(request, literals), tensors, len(pattern))
            if plan.weight <= MOST_CACHED:
                with self._lock:
                    self._plans[key] = plan
        return running.job(plan.schedule, literals.numbers, tensors, plan.heaviest_step)

    def _plan(
        self,
        read: Callable[[RequestReader, Mapping[str, Value]], dict[str, Value]],
        reader: RequestReader,
        tensors: Mapping[str, Tensor],
        request_bytes: int,
    ) -> _Plan:
        results: dict[str, Value] = {}

        def function(*values: Value) -> list[Value]:
            results.update(read(reader, dict(zip(tensors, values, strict=True))))
            return list(results.values())

        with building(EQUATIONS_PER_STEP * self._max_steps):
            program = closed(function, tensors.values())
            schedule = compile_program(program, list(tensors), list(results), self._block_bytes)
        origin = reader.origins.get(_heaviest(program)[1])
        weight = 1 + schedule.size + len(tensors) + request_bytes // 1024
        return _Plan(schedule, origin and _culprit(origin), weight)


def compile_program(
    program: Program, inputs: Sequence[str], outputs: Sequence[str], block_bytes: int
) -> running.Schedule:
    """`inputs` and `outputs` name the buffers of the program's."""
    program = split_into_blocks(program, block_bytes)
    return lower(forward_writes(expand_definitions(program, LOWERINGS)), inputs, outputs)


def _by_field(inputs: Mapping[str, Tensor]) -> dict[str, Tensor]:
    return {INPUTS + name: tensor for name, tensor in inputs.items()}


def _heaviest(program: Program) -> tuple[int, int]:
    """The cost and the origin of its costliest equation.

    Of equals the first is taken, since that is where a broadcast blew up.
    """
    most, heaviest = 0, -1
    for primitive, operands, params, results, origin in program.equations:
        cost = max(each.size for each in (*operands, *results))
        if primitive.cost:
            cost += primitive.cost(*operands, **params)
        if primitive is MAP:
            cost, origin = _heaviest(params["body"])
            cost *= params["count"]
        if cost > most:
            most, heaviest = cost, origin
    return most, heaviest


def _culprit(step: Origin) -> Culprit:
    operands = " and ".join(str(list(each)) for each in step.operand_shapes) or "numbers"
    words = f"step, {quote(step.name)}, is the {step.op} of {operands}"
    return Culprit(step.field, f"{words}, with shape {list(step.shape)}")


def arranged(outputs: Mapping[str, Any]) -> dict[str, Any]:
    """A graph's outputs, or what stands for them, in the form of its reply."""
    grads = {name.removeprefix("grads."): each for name, each in outputs.items() if name != "out"}
    return {name: outputs[name] for name in outputs.keys() & {"out"}} | {"grads": grads}
