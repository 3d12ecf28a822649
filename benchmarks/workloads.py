"""The timed cases: for each, its inputs and the same gradient in gradserve, PyTorch and JAX."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace

import jax.numpy as jnp
import torch

import gradserve_kernels as kernels


@dataclass(frozen=True)
class Op:
    """`forward` is called as (module, *inputs, **options), with torch or jax.numpy."""

    name: str
    forward: Callable
    ours: Callable
    # torch.compile had not finished a cumprod over 4,096 elements after 170 s.
    longest_compiled_axis: float = math.inf


@dataclass(frozen=True)
class Workload:
    name: str
    op: Op
    shape: tuple[int, ...]
    options: dict
    target: int
    dtype: torch.dtype = torch.float32
    zero_share: float = 0

    def quartered(self):
        """A quarter of the size, along the first axis that allows it."""
        axis = next(axis for axis, length in enumerate(self.shape) if length >= 4)
        shape = list(self.shape)
        shape[axis] //= 4
        return replace(self, shape=tuple(shape))

    @property
    def length(self):
        return self.shape[self.options["axis"]]

    def inputs(self, device):
        noise = torch.randn(self.shape, device=device)
        # Products along a lane stay near 1, as they do wherever their gradient is of use.
        x = torch.exp(noise / math.sqrt(self.length)).copysign(torch.randn_like(noise))
        if self.zero_share:
            x *= torch.rand_like(x) >= self.zero_share
        return [x.to(self.dtype)]

    def torch_forward(self, *inputs):
        return self.op.forward(torch, *inputs, **self.options)

    def jax_forward(self, *inputs):
        return self.op.forward(jnp, *inputs, **self.options)


CUMPROD = Op("cumprod", lambda module, x, axis: module.cumprod(x, axis), kernels.cumprod_grad, 16)

WORKLOADS = [
    Workload("cumprod-rows", CUMPROD, (16384, 4096), {"axis": 1}, 90),
    Workload("cumprod-zeros", CUMPROD, (16384, 4096), {"axis": 1}, 90, zero_share=1 / 5000),
    Workload("cumprod-bf16", CUMPROD, (16384, 4096), {"axis": 1}, 75, torch.bfloat16),
    Workload("cumprod-odd", CUMPROD, (16381, 4099), {"axis": 1}, 75),
    Workload("cumprod-rays", CUMPROD, (524288, 128), {"axis": 1}, 90),
    Workload("cumprod-short", CUMPROD, (4194304, 16), {"axis": 1}, 85),
    Workload("cumprod-middle", CUMPROD, (32, 2048, 1024), {"axis": 1}, 55),
    Workload("cumprod-tall", CUMPROD, (1048576, 64), {"axis": 0}, 55),
    Workload("cumprod-long", CUMPROD, (1, 2**26), {"axis": 1}, 55),
]
