"""Runs jobs on the device without holding up the event loop, or one another while one compiles."""

import asyncio
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from typing import Any, TypeVar

import anyio

from gradserve_kernels.compiling import NotCompiledError, this_thread
from gradserve_service.buffers import drop_tracebacks

Result = TypeVar("Result")


class Executor:
    def __init__(self, workers: int) -> None:
        self._workers = ThreadPoolExecutor(workers, "gradserve-device")
        self._compiler = ThreadPoolExecutor(1, "gradserve-compiler")
        self._submitted: set[Future[Any]] = set()

    @property
    def waiting(self) -> int:
        return sum(not (each.running() or each.done()) for each in self._submitted)

    def run_here(self, work: Callable[[], Result]) -> Result | None:
        """None if it needs a kernel that is not compiled yet."""
        this_thread.may_compile = False
        try:
            return work()
        except NotCompiledError:
            return None
        finally:
            this_thread.may_compile = True

    async def run(self, work: Callable[[], Result]) -> Result:
        """If this is cancelled, work that has not started never does."""
        result = await self._wait(self._workers.submit(self.run_here, work))
        return await self._wait(self._compiler.submit(work)) if result is None else result

    async def _wait(self, future: Future[Result]) -> Result:
        self._submitted.add(future)
        try:
            return await asyncio.wrap_future(future)
        except asyncio.CancelledError:
            # Work that has started still uses the memory that its request is about to give up.
            if not future.cancel():
                with anyio.CancelScope(shield=True), suppress(Exception):
                    await asyncio.wrap_future(future)
                drop_tracebacks(future.exception())
            raise
        finally:
            self._submitted.remove(future)
