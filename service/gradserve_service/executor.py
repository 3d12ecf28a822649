"""Runs jobs on the device without holding up the event loop, or one another while one compiles."""

import asyncio
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from typing import Any, TypeVar

import anyio

from gradserve_kernels.compiling import NotCompiledError, this_thread

Result = TypeVar("Result")


class Executor:
    def __init__(self, workers: int) -> None:
        self._workers = ThreadPoolExecutor(workers, "gradserve-device", _forbid_compiling)
        self._compiler = ThreadPoolExecutor(1, "gradserve-compiler")
        self._submitted: set[Future[Any]] = set()

    @property
    def waiting(self) -> int:
        return sum(not (each.running() or each.done()) for each in self._submitted)

    def run_here(self, work: Callable[[], Result]) -> Result | None:
        """None if it needs a kernel that is not compiled yet."""
        _forbid_compiling()
        try:
            return work()
        except NotCompiledError:
            return None
        finally:
            this_thread.may_compile = True

    async def run(self, work: Callable[[], Result]) -> Result:
        """If this is cancelled, work that has not started never does."""
        with suppress(NotCompiledError):
            return await self._run_on(self._workers, work)
        return await self._run_on(self._compiler, work)

    async def _run_on(self, threads: ThreadPoolExecutor, work: Callable[[], Result]) -> Result:
        future = threads.submit(work)
        self._submitted.add(future)
        try:
            return await asyncio.wrap_future(future)
        finally:
            self._submitted.remove(future)
            # Work that has started still uses the memory that its request is about to give up.
            if not (future.done() or future.cancel()):
                with anyio.CancelScope(shield=True), suppress(Exception):
                    await asyncio.wrap_future(future)


def _forbid_compiling() -> None:
    this_thread.may_compile = False
