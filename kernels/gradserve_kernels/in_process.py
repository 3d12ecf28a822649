"""Computes gradients in this process, with the checks that the service uses."""

from collections.abc import Mapping
from functools import lru_cache
from typing import Any, NamedTuple

import msgspec
import numpy as np

from gradserve_core.dtypes import DType, Shape
from gradserve_core.gradients import Gradients, Picker
from gradserve_core.operands import as_arrays
from gradserve_core.options import pack_options
from gradserve_kernels.devices import device_of, is_cupy
from gradserve_kernels.job import Array, Job
from gradserve_kernels.ops import OPS

_CHECKS = {op.name: op.check for op in OPS}


class InProcess(Gradients[Array, tuple[Array, Array]]):
    def _arrays(self, operands: Mapping[str, object]) -> Mapping[str, Any]:
        return as_arrays(operands, _as_array)

    def _compute(
        self, op: str, tensors: Mapping[str, Any], options: Mapping[str, object], pick: Picker
    ) -> Any:
        outlines = [(name, tensor.shape, tensor.dtype) for name, tensor in tensors.items()]
        job = _checked(op, pack_options(options), *outlines)
        inputs = {name: tensors[name] for name in job.inputs}
        return pick(device_of(tensors).run(job._replace(inputs=inputs)))


class _Outline(NamedTuple):
    shape: Shape
    dtype: DType


@lru_cache(maxsize=1024)
def _checked(op: str, options: bytes, *outlines: tuple[str, Shape, DType]) -> Job:
    """Cached, since checking can take longer than a kernel. As bytes, 1 differs from True."""
    tensors = {name: _Outline(shape, dtype) for name, shape, dtype in outlines}
    job: Job = _CHECKS[op](**tensors, **msgspec.msgpack.decode(options))
    return job


def _as_array(value: object) -> Array:
    return value if is_cupy(value) else np.asarray(value)
