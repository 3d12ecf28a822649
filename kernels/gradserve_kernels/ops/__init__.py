"""Every op. The service derives its routes and its spec from this list."""

from gradserve_kernels.ops import cumprod

OPS = (*cumprod.OPS,)
