"""Lets a caller keep compilers off its thread, where one would hold up other work."""

import threading
from collections.abc import Hashable, Iterator
from contextlib import contextmanager


class NotCompiledError(Exception):
    """The job needs a kernel that this thread may not compile. Run it anew on one that may."""


class _Thread(threading.local):
    may_compile = True


this_thread = _Thread()
_ready: set[Hashable] = set()


@contextmanager
def compiling(*kernel: Hashable) -> Iterator[None]:
    """For a block that compiles `kernel`, or loads it from disk, the first time that it runs."""
    if kernel not in _ready and not this_thread.may_compile:
        raise NotCompiledError
    yield
    _ready.add(kernel)


def kernels_ready() -> int:
    return len(_ready)
