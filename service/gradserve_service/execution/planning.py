"""Runs a process that plans or compiles, within its claim and until a hang-up or the deadline."""

import asyncio
import signal
import subprocess
from collections import defaultdict
from collections.abc import Awaitable, Callable
from contextlib import suppress

import anyio
import psutil

from gradserve_compiler.plans import UNROLLED
from gradserve_compiler.worker import COMMAND, NeedsProcessError
from gradserve_core.errors import BusyError, DeadlineExceededError, TooLargeError
from gradserve_service.config.settings import Settings
from gradserve_service.execution.admission import Claim, Memory

# The process is measured this often. Its claim stays this far ahead, to cover the time in between.
WATCH_SECONDS, HEADROOM = 0.05, 32 * 2**20


class PlanningProcesses:
    """Each key has one such process at a time, whose memory is claimed."""

    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        self._locks: defaultdict[int, anyio.Lock] = defaultdict(anyio.Lock)

    def turn_of(self, key: int) -> anyio.Lock:
        """Hold this while calling `plan`, and until the plan is in the cache."""
        return self._locks[key]

    async def plan(self, needed: NeedsProcessError, claim: Claim) -> object:
        before, deadline = claim.held, self._settings.deadline_seconds

        async def cover(size: int) -> None:
            if (total := before.host + size) > (most := self._settings.max_host_bytes):
                detail = f"{needed.activity} these steps takes more memory than --max-host-bytes"
                raise TooLargeError(f"{detail}, {most:,}. {UNROLLED}", "steps")
            await claim.grow(Memory(total, before.device))

        with anyio.move_on_after(deadline) as scope:
            output = await _output_for(needed, cover)
        if scope.cancelled_caught:
            detail = f"{needed.activity} was stopped at the server's --deadline-seconds"
            raise DeadlineExceededError(f"{detail}, {deadline:g}. {UNROLLED}", "steps")
        claim.shrink(before)
        return await anyio.to_thread.run_sync(needed.read, output)


async def _output_for(needed: NeedsProcessError, cover: Callable[[int], Awaitable[None]]) -> bytes:
    """`cover(size)` waits until the claim holds that much for the process."""
    await cover(covered := needed.least_memory + HEADROOM)
    # The event loop's own subprocesses copy the server's page tables, and Popen's do not.
    pipe = subprocess.PIPE
    try:
        process = subprocess.Popen(COMMAND, -1, None, pipe, pipe, pipe, start_new_session=True)
    except OSError as error:
        detail = f"the server cannot start a process for {needed.activity}: {error}"
        raise BusyError(detail) from error
    talk = asyncio.create_task(anyio.to_thread.run_sync(process.communicate, needed.message))
    try:
        while not (await asyncio.wait([talk], timeout=WATCH_SECONDS))[0]:
            # The process may have just ended. If no descriptor is free, a later look will do.
            with suppress(psutil.Error, OSError):
                if (used := psutil.Process(process.pid).memory_info().rss) + HEADROOM > covered:
                    process.send_signal(signal.SIGSTOP)
                    await cover(covered := used + 2 * HEADROOM)
                    process.send_signal(signal.SIGCONT)
    finally:
        process.kill()
        # A killed process takes a moment to end, and its memory must stay claimed until it has.
        with anyio.CancelScope(shield=True):
            await asyncio.wait([talk])
    output, errors = talk.result()
    if process.returncode == -signal.SIGKILL:
        raise MemoryError(f"the {needed.activity} process was killed")
    if process.returncode:
        raise RuntimeError(f"{needed.activity} failed: {errors.decode(errors='replace')[-2000:]}")
    return output
