"""Launches the kernels of cumprod's gradient.

runtime/lanes.py defines the terms lane, tile and span.
"""

from gradserve_kernels.runtime.cuda.runtime import aligned, limits, scratch, start
from gradserve_kernels.runtime.job import Array
from gradserve_kernels.scan.backward import CumprodGrad
from gradserve_kernels.scan.backward.plan import Plan, plan


def run(scan: CumprodGrad, x: Array, out_grad: Array, x_grad: Array) -> None:
    chosen = plan(scan.lanes, scan.reverse, x.dtype, aligned(x, out_grad, x_grad), limits())
    buffers = [scratch(size) for size in chosen.scratch]
    options = (chosen.lanes, int(scan.exclusive))
    if chosen.regime == "spread":
        start(chosen.launches[0], x, out_grad, *options, buffers[0])
        to_carries(chosen, buffers, scan.lanes.total)
    start(chosen.launches[-1], x, out_grad, x_grad, *options, *buffers[:1])


def to_carries(chosen: Plan, buffers: list[Array], lanes: int) -> None:
    """Turns each tile's span, in the first buffer, into its carry from the rest of its lane."""
    steps = list(zip(chosen.levels, buffers, [*buffers[1:], 0], strict=True))
    for level, spans, groups in steps[:-1]:
        start(level.launch(chosen.join), spans, level.rows, lanes, groups)
    for level, spans, groups in reversed(steps):
        start(level.launch(chosen.to_carries), spans, level.rows, lanes, groups)
