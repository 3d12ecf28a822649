"""Turns requests into jobs, and keeps their plans."""

import copy
import math
from collections.abc import Mapping, Sequence
from hashlib import sha256
from threading import Lock
from typing import Any, Literal, Self, cast

import msgspec
from cachetools import LRUCache

from gradserve_compiler import running
from gradserve_compiler.long_programs import LONG_BYTES, SentSteps, hash_of, needs_planning
from gradserve_compiler.plans import Plan, Request
from gradserve_compiler.reading.literals import Literals
from gradserve_compiler.reading.requests import INPUTS
from gradserve_core.checks import check_flag, wrong
from gradserve_core.dtypes import NAMES, Tensor, TensorType
from gradserve_core.errors import TooLargeError
from gradserve_core.options import pack_options
from gradserve_kernels.runtime.job import Job

# The plans that are kept may have this size between them, in the units of `Schedule.size`.
MOST_CACHED = 150_000
# So many of a plan's inputs, of a long program's literals, or of a key's bytes count as one unit.
INPUTS_PER_UNIT, LITERALS_PER_UNIT, BYTES_PER_UNIT = 8, 64, 1024
# A step has three operands at most, and a request needs no more inputs or outputs than that.
TENSORS_PER_STEP = 3
# The most memory for one block of a Jacobian's columns. More would not be faster.
BLOCK_BYTES = 2**30
# Steps of this many bytes are read in about a millisecond. Reading more counts as planning.
QUICK_BYTES = 4096


class NotPlannedError(Exception):
    """The request has no plan yet, and this planner makes none."""


class Planner:
    """`graph` and `run` take a request's arguments, and give its job. Any thread may call them."""

    def __init__(self, max_steps: float = math.inf, block_bytes: int = BLOCK_BYTES) -> None:
        self._max_steps, self._block_bytes = max_steps, block_bytes
        # Each entry is its size and then what is kept.
        self._cache: LRUCache[Any, tuple[int, Any]] = LRUCache(MOST_CACHED, lambda entry: entry[0])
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
        return self._job("graph", tensors, steps, options)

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
        named = named_outputs(outputs, self._max_steps)
        return self._job("run", _by_field(inputs), steps, {"outputs": named})

    def _job(
        self,
        route: Literal["graph", "run"],
        tensors: Mapping[str, Tensor],
        steps: object,
        options: Mapping[str, object],
    ) -> Job:
        request = Request(route, options, tensors, self._max_steps, self._block_bytes)
        types = [(field, each.shape, each.dtype) for field, each in tensors.items()]
        if isinstance(steps, SentSteps) and len(steps.data) > LONG_BYTES:
            rest = sha256(
                pack_options(options)
                + pack_options({f: (shape, NAMES[d]) for f, shape, d in types})
            ).digest()
            plan, numbers = self._long_plan(request, steps, rest)
        else:
            pattern, numbers = self._pattern_of(request, steps)
            if (
                plan := self._find(key := (pattern, packed := pack_options(options), *types))
            ) is None:
                if not self._may_plan:
                    raise NotPlannedError
                steps = steps.decoded() if isinstance(steps, SentSteps) else steps
                plan = self._plan(request, steps, request.literals_of(steps))
                size = len(tensors) // INPUTS_PER_UNIT + len(packed) // BYTES_PER_UNIT
                self._keep(key, plan, plan.schedule.size + size)
        return running.job(plan.schedule, numbers, tensors, plan.heaviest_step)

    def _pattern_of(self, request: Request, steps: object) -> tuple[bytes, list[Any]]:
        """Steps that were sent before are not decoded again, which takes longer than most jobs."""
        if not isinstance(steps, SentSteps):
            return hash_of(literals := request.literals_of(steps)), literals.numbers
        if (found := self._find(digest := steps.digest)) is None:
            if len(steps.data) > QUICK_BYTES and not self._may_plan:
                raise NotPlannedError
            found = self._pattern_of(request, steps.decoded())
            self._keep(digest, found, len(found[1]) // LITERALS_PER_UNIT)
        return cast(tuple[bytes, list[Any]], found)

    def _plan(self, request: Request, steps: object, literals: Literals) -> Plan:
        # As the server would have decoded them, so that a tuple is a list in process too.
        options = msgspec.msgpack.decode(pack_options({"steps": steps, **request.options}))
        return request._replace(options=options).plan(options["steps"], literals)

    def _long_plan(self, request: Request, steps: SentSteps, rest: bytes) -> tuple[Plan, list[Any]]:
        """Finds the plan without decoding the steps. `rest` is a hash of the request's other parts.

        The hash of the steps leads to their pattern and literals, and the pattern to the plan.
        """
        digest = steps.digest
        if planned := steps.planned:
            size = len(planned.literals) // LITERALS_PER_UNIT
            self._keep(digest, (planned.pattern, planned.literals), size)
            size = planned.plan.schedule.size + len(request.tensors) // INPUTS_PER_UNIT
            self._keep((rest, planned.pattern), planned.plan, size)
            return planned.plan, planned.literals
        pattern, numbers = self._find(digest) or (None, [])
        if plan := self._find((rest, pattern)):
            return plan, numbers
        with self._lock:
            known = {key[1]: self._cache[key][1] for key in list(self._cache) if key[0] == rest}
        types = {field: TensorType(x.shape, x.dtype) for field, x in request.tensors.items()}
        raise needs_planning(request._replace(tensors=types), steps, known)

    def _find(self, key: object) -> Any:
        with self._lock:
            return self._cache.get(key, (0, None))[1]

    def _keep(self, key: object, value: object, size: int) -> None:
        if size < MOST_CACHED:
            with self._lock:
                self._cache[key] = size + 1, value


def named_outputs(outputs: object, max_steps: float) -> dict[str, Any]:
    """Checks a run's `outputs`, and gives them as a map from the reply's keys to names."""
    given = outputs
    if isinstance(given, list) and all(isinstance(name, str) for name in given):
        given = dict(zip(given, given, strict=True))
    if not isinstance(given, dict) or not all(isinstance(key, str) for key in given):
        raise wrong("outputs", "a list of names, or a map of them", outputs)
    if len(given) > (most := TENSORS_PER_STEP * max_steps):
        raise TooLargeError(f"there are {len(given):,} outputs; the most is {most:,}", "outputs")
    return given


def _by_field(inputs: Mapping[str, Tensor]) -> dict[str, Tensor]:
    return {INPUTS + name: tensor for name, tensor in inputs.items()}


def arranged(outputs: Mapping[str, Any]) -> dict[str, Any]:
    """A graph's outputs, or what stands for them, in the form of its reply."""
    grads = {name.removeprefix("grads."): each for name, each in outputs.items() if name != "out"}
    return {name: outputs[name] for name in outputs.keys() & {"out"}} | {"grads": grads}
