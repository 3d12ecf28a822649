"""Keeps some file descriptors in reserve, so that a server that runs out can still say so.

With none left, the event loop resets each new connection before the service sees it.
"""

import asyncio
import errno
import os
from time import monotonic
from typing import Any

from gradserve_core.errors import BusyError
from gradserve_service.http.problems import problem_response
from gradserve_service.logs import log

RESERVED = 32
# A connection is accepted only if it leaves this many for the requests that are being served.
SPARE = 8
# Closing at once would reset the connection, and its client might never read the refusal.
LINGER_SECONDS = 1
LOG_SECONDS = 1


class DescriptorReserve:
    """Holds spare file descriptors open. Use it only on the event loop."""

    def __init__(self) -> None:
        self._held: list[int] = []
        self._last_logged = -float("inf")
        self.lingering = 0

    def has_room(self) -> bool:
        """Returns whether descriptors are free. While none are, the reserve is released."""
        try:
            while len(self._held) < RESERVED + SPARE:
                self._held.append(os.dup(self._held[0]) if self._held else os.open(os.devnull, 0))
        except OSError as error:
            self._keep(0)
            self._warn(error)
            return False
        self._keep(RESERVED)
        return True

    def explains(self, error: BaseException) -> bool:
        """Returns whether a request may have failed for lack of file descriptors.

        Libraries wrap that error in their own, so any failure during a shortage counts.
        """
        has_its_errno = isinstance(error, OSError) and error.errno in (errno.EMFILE, errno.ENFILE)
        return not self.has_room() or has_its_errno

    def _keep(self, count: int) -> None:
        while len(self._held) > count:
            os.close(self._held.pop())

    def _warn(self, error: OSError) -> None:
        if monotonic() - self._last_logged >= LOG_SECONDS:
            self._last_logged = monotonic()
            log.warning("out of file descriptors; raise `ulimit -n`", extra={"cause": str(error)})


def out_of_descriptors() -> BusyError:
    return BusyError("the server has too many connections and files open")


class Refusal(asyncio.Protocol):
    """Answers a connection with `busy`, whatever it asks, and closes it."""

    def __init__(self, reserve: DescriptorReserve) -> None:
        self._reserve = reserve

    def connection_made(self, transport: Any) -> None:
        response = problem_response(out_of_descriptors())
        lines = [b"HTTP/1.1 503 Service Unavailable", *map(b": ".join, response.raw_headers)]
        transport.write(b"\r\n".join([*lines, b"connection: close", b"", response.body]))
        self._reserve.lingering += 1
        seconds = LINGER_SECONDS if self._reserve.lingering <= RESERVED // 2 else 0
        self._timer = asyncio.get_running_loop().call_later(seconds, transport.abort)

    def connection_lost(self, exc: Exception | None) -> None:
        self._reserve.lingering -= 1
        self._timer.cancel()
