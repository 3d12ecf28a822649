"""Launches cumprod's kernels."""

from gradserve_kernels.cuda.runtime import aligned, limits, scratch, start
from gradserve_kernels.job import Array
from gradserve_kernels.ops.cumprod import Scan
from gradserve_kernels.ops.cumprod.plan import plan


def run(scan: Scan, x: Array, out_grad: Array, x_grad: Array) -> None:
    chosen = plan(scan.lanes, scan.reverse, x.dtype, aligned(x, out_grad, x_grad), limits())
    buffers = [scratch(size) for size in chosen.scratch]
    options = (chosen.lanes, int(scan.exclusive))
    if chosen.regime == "spread":
        start(chosen.launches[0], x, out_grad, *options, buffers[0])
        steps = list(zip(chosen.levels, buffers, [*buffers[1:], 0], strict=True))
        for level, spans, groups in steps[:-1]:
            start(level.launch(chosen.join), spans, level.rows, scan.lanes.total, groups)
        for level, spans, groups in reversed(steps):
            start(level.launch(chosen.to_carries), spans, level.rows, scan.lanes.total, groups)
    start(chosen.launches[-1], x, out_grad, x_grad, *options, *buffers[:1])
