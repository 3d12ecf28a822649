"""Lets a server pause or stop a job that has started.

A kernel does its work in slices of a few milliseconds, and calls `checkpoint` between them.
"""

from contextvars import ContextVar
from typing import Protocol


class Supervisor(Protocol):
    """A supervisor watches one job. In-process calls have none, and always run to their end."""

    # A small job's kernels go ahead of the others' on a GPU.
    is_small: bool
    may_compile: bool

    def checkpoint(self) -> None:
        """Raises if the job must stop, and waits while it is another API key's turn to run."""

    def extend_deadline(self, seconds: float) -> None: ...


supervisor: ContextVar[Supervisor | None] = ContextVar("supervisor", default=None)


def checkpoint() -> None:
    if (current := supervisor.get()) is not None:
        current.checkpoint()
