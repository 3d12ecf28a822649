"""Lets a server pause or stop a job that has started.

A kernel does its work in slices of a few milliseconds, and calls `checkpoint` between them.
"""

from contextvars import ContextVar
from typing import Protocol


class Supervisor(Protocol):
    """Watches over one job. Calls in process have none, and run to their end."""

    # A small job's kernels go ahead of the others' on a GPU.
    is_small: bool
    may_compile: bool

    def checkpoint(self) -> None:
        """Raises if the job must stop, and waits while the device is another key's to use."""

    def extend_deadline(self, seconds: float) -> None: ...


supervisor: ContextVar[Supervisor | None] = ContextVar("supervisor", default=None)


def checkpoint() -> None:
    if (current := supervisor.get()) is not None:
        current.checkpoint()
