"""Compiles kernels ahead of their first use."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, cast

import numpy as np

from gradserve_core.dtypes import DType
from gradserve_kernels.devices import Cpu, Device
from gradserve_kernels.job import implementation
from gradserve_kernels.ops import FAMILIES, all_kernels
from gradserve_kernels.ops.cumprod import cumprod

if TYPE_CHECKING:
    from gradserve_kernels.cuda.gpu import Gpu

# Between them these reach each of the CPU's kernels.
CPU_SHAPES = ((2, 8), (1 << 17, 1))


def warm(device: Device, dtypes: Sequence[DType]) -> None:
    """Everything that single ops in these dtypes can need."""
    for family in FAMILIES:
        implementation(family.__name__, device.backend)
    if isinstance(device, Cpu):
        for ones in (np.ones(shape, dtype) for dtype in dtypes for shape in CPU_SHAPES):
            device.run(cumprod(ones, ones, axis=0), {})
    else:
        cast("Gpu", device).compile(all_kernels(dtypes))
