"""Every step. Each is one function with its checks, its forward and its backward; see `Result`."""

from collections.abc import Callable

from gradserve_kernels.graph.steps import elementwise, lanes, matmul, reductions, shapes
from gradserve_kernels.graph.steps.rules import Result

STEPS: dict[str, Callable[..., Result]] = {
    **elementwise.STEPS,
    **reductions.STEPS,
    **lanes.STEPS,
    **shapes.STEPS,
    "matmul": matmul.matmul,
}
