"""Runs the process that plans a long program, and ends it at a hang-up or at the deadline."""

import signal
import subprocess
from collections import defaultdict
from functools import partial

import anyio

from gradserve_compiler.long_programs import COMMAND, NeedsProcessError, Planned
from gradserve_compiler.plans import UNROLLED
from gradserve_core.errors import BusyError, DeadlineExceededError, TooLargeError
from gradserve_service.config.settings import Settings
from gradserve_service.execution.admission import Claim, Memory


class PlanningProcesses:
    """Each key has one such process at a time, whose memory is claimed."""

    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        self._locks: defaultdict[int, anyio.Lock] = defaultdict(anyio.Lock)

    async def plan(self, needed: NeedsProcessError, claim: Claim) -> Planned:
        before, deadline = claim.held, self._settings.deadline_seconds
        if (memory := before.host + needed.memory) > (most := self._settings.max_host_bytes):
            detail = f"planning these steps takes {memory:,} bytes; --max-host-bytes is {most:,}"
            raise TooLargeError(f"{detail}. {UNROLLED}", "steps")
        async with self._locks[claim.key]:
            await claim.grow(Memory(memory, before.device))
            with anyio.move_on_after(deadline) as scope:
                output = await _output_for(needed.message)
            if scope.cancelled_caught:
                detail = f"planning was stopped at the server's --deadline-seconds, {deadline:g}"
                raise DeadlineExceededError(f"{detail}. {UNROLLED}", "steps")
            claim.shrink(before)
        return await anyio.to_thread.run_sync(needed.read, output)


async def _output_for(message: bytes) -> bytes:
    # The event loop's own subprocesses copy the server's page tables, and Popen's do not.
    pipe = subprocess.PIPE
    try:
        process = subprocess.Popen(COMMAND, -1, None, pipe, pipe, pipe, start_new_session=True)
    except OSError as error:
        raise BusyError(f"the server cannot start a process to plan with: {error}") from error
    try:
        talk = partial(process.communicate, message)
        output, errors = await anyio.to_thread.run_sync(talk, abandon_on_cancel=True)
    finally:
        process.kill()
    if process.returncode == -signal.SIGKILL:
        raise MemoryError("the planning process was killed")
    if process.returncode:
        raise RuntimeError(f"planning failed: {errors.decode(errors='replace')[-2000:]}")
    return output
