"""What a graph can do and NumPy has no function for. They work on plain arrays too."""

from gradserve.functions.elementwise import logsumexp, relu, sigmoid, softmax, stop_gradient
from gradserve.functions.lanes import cumprod, cumsum, linear_recurrence, set_value, topk
from gradserve.functions.loops import scan
from gradserve.functions.random import normal, uniform

__all__ = [
    "cumprod",
    "cumsum",
    "linear_recurrence",
    "logsumexp",
    "normal",
    "relu",
    "scan",
    "set_value",
    "sigmoid",
    "softmax",
    "stop_gradient",
    "topk",
    "uniform",
]
