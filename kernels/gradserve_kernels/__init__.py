"""gradserve's gradients without a server: NumPy in, NumPy out; CuPy in, CuPy out."""

from gradserve_core.errors import GradserveError, InvalidArgumentError
from gradserve_kernels.functions import cumprod_grad

__all__ = ["GradserveError", "InvalidArgumentError", "cumprod_grad"]
