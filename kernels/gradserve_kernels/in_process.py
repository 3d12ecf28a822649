"""Computes gradients in this process, with the checks that the service uses."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from gradserve_core.gradients import Gradients, Picker
from gradserve_core.operands import as_arrays
from gradserve_kernels.devices import device_of, is_cupy
from gradserve_kernels.job import Array
from gradserve_kernels.ops import OPS

_CHECKS = {op.name: op.check for op in OPS}


class InProcess(Gradients[Array, tuple[Array, Array]]):
    def _arrays(self, operands: Mapping[str, object]) -> Mapping[str, Any]:
        return as_arrays(operands, lambda value: value if is_cupy(value) else np.asarray(value))

    def _compute(
        self, op: str, tensors: Mapping[str, Any], options: Mapping[str, object], pick: Picker
    ) -> Any:
        return pick(device_of(tensors).run(_CHECKS[op](**tensors, **options)))
