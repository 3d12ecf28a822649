"""gradserve's gradients without a server: NumPy in, NumPy out; CuPy in, CuPy out."""

from gradserve_core.errors import GradserveError, InvalidArgumentError
from gradserve_kernels.in_process import InProcess as _InProcess

_here = _InProcess()
amax_grad = _here.amax_grad
amin_grad = _here.amin_grad
cumprod_grad = _here.cumprod_grad
frobenius_norm_grad = _here.frobenius_norm_grad
logsumexp_grad = _here.logsumexp_grad
max_grad = _here.max_grad
mean_grad = _here.mean_grad
min_grad = _here.min_grad
p_norm_grad = _here.p_norm_grad
prod_grad = _here.prod_grad
set_value_grad = _here.set_value_grad
sum_grad = _here.sum_grad
topk_grad = _here.topk_grad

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
