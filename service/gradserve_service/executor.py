"""Runs jobs on the device without holding up the event loop, or one another while one compiles."""

import asyncio
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from time import perf_counter
from typing import Any, TypeVar

import anyio

from gradserve_kernels.compiling import NotCompiledError, this_thread
from gradserve_service.buffers import drop_tracebacks

Result = TypeVar("Result")

# The event loop may be held this long. A thread would add a tenth or more to such a job.
BRIEF_SECONDS = 0.003
MOST_REMEMBERED = 4096


class Executor:
    def __init__(self, workers: int) -> None:
        self._workers = ThreadPoolExecutor(workers, "gradserve-device")
        self._compiler = ThreadPoolExecutor(1, "gradserve-compiler")
        self._brief: set[int | None] = set()
        self._submitted: set[Future[Any]] = set()

    @property
    def waiting(self) -> int:
        return sum(not (each.running() or each.done()) for each in self._submitted)

    def is_brief(self, kind: int | None) -> bool:
        """Whether work of this kind lately took too little time to be worth a thread."""
        return kind in self._brief

    def run_here(self, work: Callable[[], Result], kind: int | None) -> Result | None:
        """None if it needs a kernel that is not compiled yet."""
        this_thread.may_compile, start = False, perf_counter()
        try:
            result = work()
        except NotCompiledError:
            return None
        finally:
            this_thread.may_compile = True
        if kind is not None and perf_counter() - start < BRIEF_SECONDS:
            if len(self._brief) >= MOST_REMEMBERED:
                self._brief.clear()
            self._brief.add(kind)
        else:
            self._brief.discard(kind)
        return result

    async def run(self, work: Callable[[], Result], kind: int | None) -> Result:
        """If this is cancelled, work that has not started never does."""
        result = await self._wait(self._workers.submit(self.run_here, work, kind))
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
