"""Tracks one request and its reply: the id, the timed phases, and what is logged and counted."""

import os
from time import perf_counter

from starlette.types import Message, Receive, Scope, Send

from gradserve.http.wire import PROTOCOL

LONGEST_ID = 200


class Exchange:
    def __init__(self, scope: Scope, receive: Receive, send: Send) -> None:
        self.scope, self.receive, self._send = scope, receive, send
        self.headers = {
            name.decode("latin-1"): value.decode("latin-1") for name, value in scope["headers"]
        }
        # A gateway may add an id of its own after the caller's.
        given = next((value for name, value in scope["headers"] if name == b"x-request-id"), b"")
        self.request_id = given[:LONGEST_ID].decode("latin-1") or os.urandom(16).hex()
        # This is the number of the request's API key; see `Keys.identify`.
        self.key = 0
        # Unlike the path, the route's name comes from a fixed set, so it can label a metric.
        self.route = "other"
        self.parameters: dict[str, str] = {}
        self.status, self.code = 0, "ok"
        self.received = self.sent = 0
        self.phases: dict[str, float] = {}
        self._start = self._last = perf_counter()

    @property
    def seconds(self) -> float:
        return perf_counter() - self._start

    def end_phase(self, phase: str) -> None:
        """Adds the time since the previous phase ended to this phase."""
        now = perf_counter()
        self.phases[phase], self._last = self.phases.get(phase, 0) + now - self._last, now

    async def send(self, message: Message) -> None:
        if message["type"] == "http.response.start":
            self.status, self.phases["total"] = message["status"], self.seconds
            timing = ", ".join([f"{name};dur={1000 * n:.3f}" for name, n in self.phases.items()])
            message["headers"] = [
                *message["headers"],
                (b"x-request-id", self.request_id.encode("latin-1")),
                (b"server-timing", timing.encode()),
                (b"x-gradserve-protocol", b"%d" % PROTOCOL),
            ]
            # Gateways replace X-Request-ID but leave this alone, so clients match replies by it.
            if call_id := self.headers.get("x-call-id"):
                message["headers"].append((b"x-call-id", call_id[:LONGEST_ID].encode("latin-1")))
        await self._send(message)
        self.sent += len(message.get("body", b""))
