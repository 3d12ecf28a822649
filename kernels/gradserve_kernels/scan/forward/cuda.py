"""Launches the scans' kernels."""

from gradserve_kernels.runtime.cuda.runtime import limits, scratch, start
from gradserve_kernels.runtime.job import Array
from gradserve_kernels.scan.backward.cuda import to_carries
from gradserve_kernels.scan.forward import Scan
from gradserve_kernels.scan.forward.plan import plan


def run(scan: Scan, x: Array, out: Array, addend: Array = None) -> None:
    addend = x if addend is None else addend
    chosen = plan(scan, x.dtype, limits())
    buffers = [scratch(size) for size in chosen.scratch]
    if buffers:
        start(chosen.launches[0], x, addend, chosen.lanes, buffers[0])
        to_carries(chosen, buffers, scan.lanes.total)
    start(chosen.launches[-1], x, addend, out, chosen.lanes, int(scan.exclusive), *buffers[:1])
