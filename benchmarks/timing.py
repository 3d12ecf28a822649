"""Clocks, and the copy that every kernel is measured against."""

import platform
import statistics
import time
from importlib.metadata import version

import numpy as np
import torch

from gradserve_core.dtypes import BFLOAT16

BATCH_SECONDS = 0.03


def milliseconds(call, wait):
    """The median over batches of the time of one call. `wait(result)` ends a batch."""

    def batch(calls):
        start = time.perf_counter()
        for _ in range(calls):
            result = call()
        wait(result)
        return (time.perf_counter() - start) / calls

    batch(1)
    calls = max(1, round(BATCH_SECONDS / batch(1)))
    return 1000 * statistics.median(batch(calls) for _ in range(5))


def waiter(device):
    return lambda result: torch.cuda.synchronize() if device == "cuda" else None


def copy_rate(device):
    """Bytes read plus bytes written, a millisecond."""
    source = torch.randn(2**26, device=device)
    target = torch.empty_like(source)
    return 2 * source.nbytes / milliseconds(lambda: target.copy_(source), waiter(device))


def as_ours(tensor):
    """A NumPy or CuPy view of a torch tensor."""
    if tensor.dtype == torch.bfloat16:
        return as_ours(tensor.view(torch.int16)).view(BFLOAT16)
    if tensor.is_cuda:
        import cupy

        return cupy.from_dlpack(tensor.detach())
    return tensor.detach().numpy()


def as_torch(array):
    if array.dtype == BFLOAT16:
        return torch.from_dlpack(array.view(np.int16)).view(torch.bfloat16)
    return torch.from_dlpack(array)


def machine(device):
    if device == "cuda":
        import cupy

        hardware, backend = torch.cuda.get_device_name(), f"CuPy {cupy.__version__}"
    else:
        hardware = f"{torch.get_num_threads()} threads of {_processor()}"
        backend = f"Numba {version('numba')}"
    return f"{hardware}; {backend}, PyTorch {version('torch')}, JAX {version('jax')}"


def _processor():
    if platform.system() != "Linux":
        return platform.processor()
    with open("/proc/cpuinfo") as lines:
        names = (line.partition(":")[2].strip() for line in lines if line.startswith("model name"))
        return next(names, platform.machine())
