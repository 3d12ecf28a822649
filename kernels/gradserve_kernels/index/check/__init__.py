"""Checks int32 or int64 indices into one axis, and gives them as int64 counted from its front."""

from typing import NamedTuple

from gradserve_core.errors import InvalidArgumentError


class Bounds(NamedTuple):
    """With `wraps`, a negative index counts from the end. `fault` has {} for a bad index."""

    length: int
    wraps: bool
    fault: str

    @property
    def least(self) -> int:
        return -self.length if self.wraps else 0

    def error(self, index: int) -> InvalidArgumentError:
        """Both back ends report the first bad index in C order."""
        return InvalidArgumentError(self.fault.format(index))
