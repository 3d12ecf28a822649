"""What a graph can do and NumPy has no function for. They work on plain arrays too."""

from gradserve.functions.elementwise import logsumexp, sigmoid, softmax
from gradserve.functions.lanes import cumprod, cumsum, linear_recurrence, set_value, topk
from gradserve.functions.loops import scan

__all__ = [
    "cumprod",
    "cumsum",
    "linear_recurrence",
    "logsumexp",
    "scan",
    "set_value",
    "sigmoid",
    "softmax",
    "topk",
]
