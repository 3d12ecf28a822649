"""Runs jobs on the device without holding up the event loop."""

import asyncio
from collections.abc import Callable, Hashable
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

from gradserve_kernels.devices import Device
from gradserve_kernels.job import Array, Job
from gradserve_service.buffers import BufferPool
from gradserve_service.tracing import Stopwatch

Result = TypeVar("Result")

# Work on no more than this takes less time than handing it to a thread and back.
TINY_BYTES = 8 * 1024
MOST_REMEMBERED = 4096


class Executor:
    def __init__(self, device: Device, pool: BufferPool) -> None:
        self._device, self._pool = device, pool
        self._threads = ThreadPoolExecutor(device.workers, "gradserve-device")
        self._on_threads = 0
        self._compiled: set[Hashable] = set()

    async def answer(
        self,
        size: int,
        check: Callable[[], Job],
        respond: Callable[[dict[str, Array]], Result],
        stopwatch: Stopwatch,
    ) -> Result:
        """Checks a request of `size` bytes, runs its job, and responds with the gradients."""
        early = check() if size <= TINY_BYTES else None

        def work() -> Result:
            stopwatch.end("queue")
            job = early or check()
            gradients = {
                name: self._pool.array(shape, job.dtype) for name, shape in job.outputs.items()
            }
            stopwatch.phases |= self._device.run_from_host(job, gradients)
            return respond(gradients)

        is_tiny = early and early.output_size * early.dtype.itemsize <= TINY_BYTES
        kind = _kind(early) if early and is_tiny else None
        # Only what has run before needs no compiler, and only an idle device answers at once.
        if kind in self._compiled and not self._on_threads:
            return work()
        self._on_threads += 1
        try:
            result = await asyncio.wrap_future(self._threads.submit(work))
        finally:
            self._on_threads -= 1
        if kind is not None:
            if len(self._compiled) >= MOST_REMEMBERED:
                self._compiled.clear()
            self._compiled.add(kind)
        return result


def _kind(job: Job) -> Hashable:
    """Jobs of one kind use the same kernels."""
    return job.family, job.spec, *job.outputs, *(array.dtype for array in job.inputs.values())
