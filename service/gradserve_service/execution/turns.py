"""Shares the device among the API keys that have long jobs on it, and stops jobs that must end."""

import threading
from collections.abc import Callable
from time import monotonic
from typing import TypeVar

from gradserve_core.errors import DeadlineExceededError
from gradserve_kernels.runtime.supervision import supervisor

Result = TypeVar("Result")

# A job needs no turn until it has run this long, so that a short one never waits for one.
FREE_SECONDS = 0.01
TURN_SECONDS = 0.02


class JobStoppedError(Exception):
    """The job's caller has left."""


class Turns:
    """Gives each key equal time, however many jobs it has. Any thread may use it.

    A turn ends by the clock and no lock is held during it, so a stuck job blocks no other.
    """

    def __init__(self) -> None:
        # This maps each key to its jobs. The first key in it has the turn.
        self._line: dict[int, set[object]] = {}
        self._turn_ends = 0.0
        self._changed = threading.Condition()

    def take(self, key: int, job: object) -> bool:
        """Returns whether it is the key's turn. If not, it first waits for the turn to pass on."""
        with self._changed:
            self._line.setdefault(key, set()).add(job)
            if len(self._line) > 1 and monotonic() >= self._turn_ends:
                first = next(iter(self._line))
                self._line[first] = self._line.pop(first)
                self._begin_turn()
            if next(iter(self._line)) == key:
                return True
            self._changed.wait(self._turn_ends - monotonic())
            return False

    def leave(self, key: int, job: object) -> None:
        with self._changed:
            self._line[key].remove(job)
            if not self._line[key]:
                if next(iter(self._line)) == key:
                    self._begin_turn()
                del self._line[key]

    def _begin_turn(self) -> None:
        self._turn_ends = monotonic() + TURN_SECONDS
        self._changed.notify_all()


class JobSupervisor:
    """Enforces one job's deadline and its key's turns, at each checkpoint of its kernels."""

    def __init__(self, turns: Turns, key: int, is_small: bool, deadline_seconds: float) -> None:
        self._turns, self._key, self._seconds = turns, key, deadline_seconds
        self.is_small = is_small
        self.may_compile = self._is_stopped = self._is_in_line = False

    def run(self, work: Callable[[], Result]) -> Result:
        start, token = monotonic(), supervisor.set(self)
        self._deadline, self._free_until = start + self._seconds, start + FREE_SECONDS
        try:
            return work()
        finally:
            supervisor.reset(token)
            if self._is_in_line:
                self._is_in_line = False
                self._turns.leave(self._key, self)

    def stop(self) -> None:
        self._is_stopped = True

    def extend_deadline(self, seconds: float) -> None:
        self._deadline += seconds

    def checkpoint(self) -> None:
        while not self._is_stopped:
            if (now := monotonic()) > self._deadline:
                raise DeadlineExceededError("the job was stopped")
            if now < self._free_until:
                return
            self._is_in_line = True
            if self._turns.take(self._key, self):
                return
        raise JobStoppedError
