"""Launches the kernels for sums, products and maxima."""

from gradserve_kernels.reduce.forward import Fold
from gradserve_kernels.reduce.forward.plan import Plan, plan
from gradserve_kernels.runtime.cuda.reduce import rule_options, summarise
from gradserve_kernels.runtime.cuda.runtime import limits, start
from gradserve_kernels.runtime.job import Array

NO_OPTIONS = rule_options()


def run(fold: Fold, x: Array, out: Array) -> None:
    launch(plan(fold, x.dtype, limits()), x.data.ptr, out, fold.scale)


def launch(chosen: Plan, address: int, out: Array, scale: float = 1.0) -> None:
    source = summarise(chosen.cut, address, NO_OPTIONS) if chosen.cut else address
    start(chosen.launch, source, out, chosen.geometry, scale)
