"""Computes gradients without a server, from NumPy arrays or CUDA tensors to the same kind."""

from gradserve_core.errors import GradserveError, InvalidArgumentError
from gradserve_kernels.in_process import ENGINE as _HERE

amax_grad = _HERE.amax_grad
amin_grad = _HERE.amin_grad
cumprod_grad = _HERE.cumprod_grad
frobenius_norm_grad = _HERE.frobenius_norm_grad
logsumexp_grad = _HERE.logsumexp_grad
max_grad = _HERE.max_grad
mean_grad = _HERE.mean_grad
min_grad = _HERE.min_grad
p_norm_grad = _HERE.p_norm_grad
prod_grad = _HERE.prod_grad
set_value_grad = _HERE.set_value_grad
sum_grad = _HERE.sum_grad
topk_grad = _HERE.topk_grad

__all__ = [
    "GradserveError",
    "InvalidArgumentError",
    "amax_grad",
    "amin_grad",
    "cumprod_grad",
    "frobenius_norm_grad",
    "logsumexp_grad",
    "max_grad",
    "mean_grad",
    "min_grad",
    "p_norm_grad",
    "prod_grad",
    "set_value_grad",
    "sum_grad",
    "topk_grad",
]
