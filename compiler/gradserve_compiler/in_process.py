"""Runs programs in this process, for the adapters that have no server."""

import math
import os
import threading
from collections.abc import Mapping, Sequence
from typing import Any, cast

from gradserve_compiler.disk_cache import DiskCache
from gradserve_compiler.long_programs import SentSteps
from gradserve_compiler.planner import BLOCK_BYTES, Planner
from gradserve_compiler.plans import Request
from gradserve_compiler.prepared import MOST_RECORDED, target_of
from gradserve_compiler.reading.requests import INPUTS
from gradserve_compiler.recipes import Compiled, Recipe
from gradserve_compiler.running import Bound
from gradserve_compiler.worker import NeedsProcessError, answer_to
from gradserve_core.dtypes import TensorType
from gradserve_core.errors import InvalidArgumentError
from gradserve_core.options import pack_option
from gradserve_kernels import foreign
from gradserve_kernels.devices import device_of
from gradserve_kernels.in_process import InProcess
from gradserve_kernels.runtime.device import Device
from gradserve_kernels.runtime.job import Job
from gradserve_kernels.torch_replay import replay_for

PLANNER = Planner()
MOST_CACHED_BYTES = 2**30
# Compiling raises Python's recursion limit for a while, so only one thread may do it at a time.
_compiling = threading.Lock()


class _Engine:
    """An adapter keeps `plans` for one call. For PyTorch's CUDA tensors they get a "replay"."""

    def _kernels(self, plans: dict[object, Any]) -> InProcess:
        return InProcess(plans)

    def _evaluate(
        self,
        inputs: Mapping[str, Any],
        constants: Mapping[str, Any],
        steps: Sequence[Any],
        outputs: Sequence[str],
        is_prepared: bool,
        plans: dict[object, Any],
    ) -> list[Any]:
        given = {INPUTS + name: each for name, each in {**inputs, **constants}.items()}
        names = [f"outputs.{number}" for number in range(len(outputs))]
        with foreign.CallerStream(given.values()) as caller:
            tensors = {field: caller.as_array(each) for field, each in given.items()}
            device = device_of(tensors)
            if (job := plans.get(device.name)) is None:
                types = {field: TensorType(x.shape, x.dtype) for field, x in tensors.items()}
                job = plans[device.name] = _job(device, types, steps, outputs, is_prepared)
            only_queues = cast(Bound, job.spec).schedule.only_queues
            if caller.is_capturing and not only_queues:
                detail = "a CUDA graph cannot hold cuBLAS, a sort or a check of indices"
                raise InvalidArgumentError(f"{detail}, and this call needs one; leave it outside")
            job = job._replace(inputs={field: tensors[field] for field in job.inputs})
            found = caller.run(device, job, {})
        if only_queues and job.kernel_runs <= MOST_RECORDED and not plans.get("replay"):
            plans["replay"] = replay_for(job, caller, list(given)[: len(inputs)], names)
        return [found[name] for name in names]


def _job(
    device: Device,
    types: Mapping[str, TensorType],
    steps: Sequence[Any],
    outputs: Sequence[str],
    is_prepared: bool,
) -> Job:
    named = {str(number): name for number, name in enumerate(outputs)}
    if not is_prepared:
        return PLANNER.run({n.removeprefix(INPUTS): x for n, x in types.items()}, steps, named)
    request = Request("run", {"outputs": named}, types, math.inf, BLOCK_BYTES)
    recipe = Recipe(request, SentSteps(pack_option("steps", steps), False), target_of(device))
    cache = DiskCache(os.environ.get("GRADSERVE_CACHE_DIR", ""), MOST_CACHED_BYTES, 1)
    try:
        compiled = recipe.compiled(cache, 0)
    except NeedsProcessError as needed:
        # Here a compiler holds up nobody but its caller, so it needs no process of its own.
        with _compiling:
            compiled = cast(Compiled, needed.read(answer_to(needed.message)))
    return compiled.prepared.job(types)


ENGINE = _Engine()
