"""Tracks which kernels are compiled, so that a server can keep compilers off its busy threads."""

from collections.abc import Hashable, Iterator
from contextlib import contextmanager, nullcontext
from time import monotonic

from gradserve_kernels.runtime.supervision import supervisor


class NotCompiledError(Exception):
    """The job needs a kernel that it may not compile. Run it anew with `may_compile` set."""


_ready: set[Hashable] = set()


@contextmanager
def compiling(*kernel: Hashable) -> Iterator[None]:
    """Wraps code that compiles `kernel`, or loads it from disk, the first time that it runs."""
    with nullcontext() if kernel in _ready else loading():
        yield
    _ready.add(kernel)


@contextmanager
def loading() -> Iterator[None]:
    """Wraps code that compiles or loads a kernel, which may take long."""
    if (current := supervisor.get()) and not current.may_compile:
        raise NotCompiledError
    start = monotonic()
    yield
    if current:
        # Compiling does not count toward the deadline, or a short deadline would fail the first job
        # that uses each kernel, and only that job.
        current.extend_deadline(monotonic() - start)


def kernels_ready() -> int:
    return len(_ready)
