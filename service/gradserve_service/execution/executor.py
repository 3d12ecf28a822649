"""Runs jobs on threads, so that none holds up the event loop or another key's jobs."""

import asyncio
from collections.abc import Awaitable, Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from time import perf_counter
from typing import Any, Literal, NamedTuple, TypeAlias

import anyio

from gradserve_kernels.runtime.compiling import NotCompiledError
from gradserve_service.config.settings import Settings
from gradserve_service.execution.buffers import drop_tracebacks
from gradserve_service.execution.turns import JobSupervisor, Turns

# The event loop may be held this long. A thread would add a tenth or more to such a job.
BRIEF_SECONDS = 0.003
MOST_REMEMBERED = 4096
# A job is small if its lower estimate is under this. It then takes a few milliseconds at most.
SMALL_SECONDS = 0.0002
# Even where one job fills the device, so that a runaway does not stop its key's other jobs.
LARGE_WORKERS = 4

Queue: TypeAlias = Literal["small", "large", "compiling"]


class Work(NamedTuple):
    """`run` never returns None. `kind` and `least_seconds` are those of the `Order`."""

    run: Callable[[], Any]
    key: int
    kind: int | None
    least_seconds: float


class Executor:
    """For the event loop's thread.

    Each key has its own workers, so a key that floods the server waits behind itself alone. It has
    three queues, so that its small jobs wait neither for its large ones nor for a compiler.
    """

    def __init__(self, settings: Settings, workers: int) -> None:
        self._deadline_seconds = settings.deadline_seconds
        self._counts: dict[Queue, int] = {"small": workers, "large": LARGE_WORKERS, "compiling": 1}
        self._workers: dict[tuple[int, Queue], asyncio.Semaphore] = {}
        self._threads = ThreadPoolExecutor(settings.max_in_flight, "gradserve-job")
        self._turns = Turns()
        self._brief: set[int | None] = set()
        self.waiting = 0

    def is_brief(self, work: Work) -> bool:
        """Whether work of this kind lately took too little time to be worth a thread."""
        return work.kind in self._brief

    def run_here(self, work: Work) -> Any:
        """Returns None if the work needs a kernel that is not compiled yet."""
        return self._timed(work, self._supervisor(work))

    async def run(self, work: Work, prepare: Callable[[], Awaitable[None]]) -> Any:
        """Awaits `prepare` once a worker is free. If this is cancelled, the job stops."""
        supervisor = self._supervisor(work)
        queue: Queue = "small" if supervisor.is_small else "large"
        # A large job compiles where it is, since starting it anew could waste minutes.
        supervisor.may_compile = not supervisor.is_small
        if (result := await self._run_in(queue, work, supervisor, prepare)) is None:
            supervisor.may_compile = True
            result = await self._run_in("compiling", work, supervisor, prepare)
        return result

    async def _run_in(
        self,
        queue: Queue,
        work: Work,
        supervisor: JobSupervisor,
        prepare: Callable[[], Awaitable[None]],
    ) -> Any:
        if (workers := self._workers.get((work.key, queue))) is None:
            workers = self._workers[work.key, queue] = asyncio.Semaphore(self._counts[queue])
        self.waiting += 1
        try:
            await workers.acquire()
        finally:
            self.waiting -= 1
        try:
            await prepare()
            return await self._on_thread(work, supervisor)
        finally:
            workers.release()

    async def _on_thread(self, work: Work, supervisor: JobSupervisor) -> Any:
        future = self._threads.submit(self._timed, work, supervisor)
        try:
            return await asyncio.wrap_future(future)
        except asyncio.CancelledError:
            supervisor.stop()
            # Until its next checkpoint, the job uses the memory that its request is giving up.
            if not future.cancel():
                with anyio.CancelScope(shield=True), suppress(Exception):
                    await asyncio.wrap_future(future)
                drop_tracebacks(future.exception())
            raise

    def _supervisor(self, work: Work) -> JobSupervisor:
        is_small = work.least_seconds < SMALL_SECONDS
        return JobSupervisor(self._turns, work.key, is_small, self._deadline_seconds)

    def _timed(self, work: Work, supervisor: JobSupervisor) -> Any:
        start = perf_counter()
        try:
            result = supervisor.run(work.run)
        except NotCompiledError:
            return None
        if work.kind is not None and perf_counter() - start < BRIEF_SECONDS:
            if len(self._brief) >= MOST_REMEMBERED:
                self._brief.clear()
            self._brief.add(work.kind)
        else:
            self._brief.discard(work.kind)
        return result
