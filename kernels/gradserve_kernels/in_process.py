"""Computes gradients in this process, with the checks that the service uses."""

from collections.abc import Mapping
from functools import lru_cache
from typing import Any

import msgspec
import numpy as np

from gradserve_core.dtypes import DType, Shape, TensorType
from gradserve_core.errors import InvalidArgumentError
from gradserve_core.gradients import Gradients, OpArguments
from gradserve_core.operands import as_arrays, check_destination, check_writable
from gradserve_core.options import pack_options
from gradserve_kernels import foreign
from gradserve_kernels.devices import device_of
from gradserve_kernels.ops import OPS
from gradserve_kernels.runtime.device import is_cupy
from gradserve_kernels.runtime.job import QUEUING, Array, Job
from gradserve_kernels.torch_replay import replay_for

_CHECKS = {op.name: op.check for op in OPS}


class InProcess(Gradients[Array, tuple[Array, Array]]):
    def __init__(self, plans: dict[object, Any] | None = None) -> None:
        """If `plans` is given, a call on PyTorch's CUDA tensors leaves its "replay" there."""
        self._plans = plans

    def _compute(self, task: OpArguments) -> Any:
        if task.keep:
            raise InvalidArgumentError("keep needs a server to keep the gradient on", "keep")
        with foreign.CallerStream([*task.tensors.values(), *task.into.values()]) as caller:
            tensors = as_arrays(task.tensors, caller.as_array)
            tensor_types = [(name, tensor.shape, tensor.dtype) for name, tensor in tensors.items()]
            job = _checked(task.op, pack_options(task.options), *tensor_types)
            job = job._replace(inputs={name: tensors[name] for name in job.inputs})
            if into := {name: caller.as_destination(each) for name, each in task.into.items()}:
                _check_destinations(job, into)
            outputs = caller.run(device_of(tensors | into), job, into)
            if self._plans is not None and job.family in QUEUING and not self._plans.get("replay"):
                self._plans["replay"] = replay_for(job, caller, list(tensors), list(outputs))
            return task.pick(outputs | {n: x for n, x in task.into.items() if n in outputs})


ENGINE = InProcess()


def _check_destinations(job: Job, into: Mapping[str, Any]) -> None:
    arrays = [*job.inputs.values(), *into.values()]
    kind = next((type(array) for array in arrays if is_cupy(array)), np.ndarray)
    for place, (name, array) in enumerate(into.items(), len(job.inputs)):
        check_writable(array, kind)
        if name in job.outputs:
            check_destination(name, array, *job.outputs[name])
        if any(isinstance(a, kind) and np.may_share_memory(a, array) for a in arrays[:place]):
            raise InvalidArgumentError(
                "into overlaps another argument; give it its own array", "into"
            )


@lru_cache(maxsize=1024)
def _checked(op: str, options: bytes, *tensor_types: tuple[str, Shape, DType]) -> Job:
    """Checks an op's arguments. It is cached, since checking can take longer than a kernel.

    The options come packed as bytes, so that the cache tells 1 from True.
    """
    tensors = {name: TensorType(shape, dtype) for name, shape, dtype in tensor_types}
    job: Job = _CHECKS[op](**tensors, **msgspec.msgpack.decode(options))
    return job
