"""Launches a correlation."""

from gradserve_kernels.linalg.correlate import Correlation
from gradserve_kernels.linalg.correlate.plan import kernels_for, launch, parts
from gradserve_kernels.runtime.cuda.launch import int64_struct
from gradserve_kernels.runtime.cuda.runtime import pace, scratch, start
from gradserve_kernels.runtime.job import Array


def run(spec: Correlation, x: Array, y: Array, out: Array) -> None:
    add_terms, add_pieces = kernels_for(x.dtype)
    sums = scratch(spec.pieces * out.nbytes) if spec.pieces > 1 else out
    for part in parts(spec):
        threads = part.last - part.first
        pace(2 * threads * (part.stop - part.start))
        start(launch(add_terms, threads), x, y, sums, int64_struct(*spec), int64_struct(*part))
    if spec.pieces > 1:
        start(launch(add_pieces, out.size), sums, out, out.size, spec.pieces)
