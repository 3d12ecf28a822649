"""Raises the error for a bad index that a prepared program has met on its way."""

from collections.abc import Sequence
from typing import TypeAlias

from gradserve_core.errors import InvalidArgumentError
from gradserve_kernels.index.check import Bounds
from gradserve_kernels.runtime.job import Culprit

NO_FAULT = -(2**63)
Checks: TypeAlias = tuple[tuple[Bounds, Culprit | None], ...]


def raise_first(checks: Checks, faults: Sequence[int]) -> None:
    for (bounds, step), index in zip(checks, faults, strict=True):
        if index != NO_FAULT:
            error: InvalidArgumentError = bounds.error(index)
            raise step.blamed_for(error) if step else error
