"""Tracks one request and its reply: the id, the timed phases, and what is logged and counted."""

import os
from functools import cache
from time import perf_counter
from typing import Self

from starlette.types import Message, Receive, Scope, Send

from gradserve.http.wire import PROTOCOL

LONGEST_ID = 200


class Exchange:
    # These are ASGI's. A request that takes the shortcut has none.
    receive: Receive
    _send: Send

    def __init__(self, scope: Scope, headers: dict[str, str], request_id: str) -> None:
        self.scope, self.headers, self.request_id = scope, headers, request_id
        # This is the number of the request's API key; see `Keys.identify`.
        self.key = 0
        # Unlike the path, the route's name comes from a fixed set, so it can label a metric.
        self.route = "other"
        self.parameters: dict[str, str] = {}
        self.status, self.code = 0, "ok"
        self.received = self.sent = 0
        self.phases: dict[str, float] = {}
        self._start = self._last = perf_counter()

    @classmethod
    def of(cls, scope: Scope, receive: Receive, send: Send) -> Self:
        fields = scope["headers"]
        headers = {name.decode("latin-1"): value.decode("latin-1") for name, value in fields}
        # A gateway may add an id of its own after the caller's.
        given = next((value for name, value in fields if name == b"x-request-id"), b"")
        self = cls(scope, headers, given[:LONGEST_ID].decode("latin-1") or os.urandom(16).hex())
        self.receive, self._send = receive, send
        return self

    def end_phase(self, phase: str) -> None:
        """Adds the time since the previous phase ended to this phase."""
        now = perf_counter()
        self.phases[phase], self._last = self.phases.get(phase, 0) + now - self._last, now

    def start_reply(self, status: int) -> bytes:
        """Notes that the reply starts, and returns its Server-Timing."""
        phases = self.phases
        self.status, phases["total"] = status, perf_counter() - self._start
        return _timing_format(*phases) % tuple([1000 * seconds for seconds in phases.values()])

    async def send(self, message: Message) -> None:
        if message["type"] == "http.response.start":
            message["headers"] = [
                *message["headers"],
                (b"x-request-id", self.request_id.encode("latin-1")),
                (b"server-timing", self.start_reply(message["status"])),
                (b"x-gradserve-protocol", b"%d" % PROTOCOL),
            ]
            # Gateways replace X-Request-ID but leave this alone, so clients match replies by it.
            if call_id := self.headers.get("x-call-id"):
                message["headers"].append((b"x-call-id", call_id[:LONGEST_ID].encode("latin-1")))
        await self._send(message)
        self.sent += len(message.get("body", b""))


@cache
def _timing_format(*phases: str) -> bytes:
    return ", ".join(f"{name};dur=%.3f" for name in phases).encode()
