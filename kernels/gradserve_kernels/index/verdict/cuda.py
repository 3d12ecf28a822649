"""Waits for the verdicts, and downloads them."""

from gradserve_kernels.index.verdict import Checks, raise_first
from gradserve_kernels.runtime.job import Array


def run(checks: Checks, faults: Array) -> None:
    raise_first(checks, faults.get().tolist())
