"""Gives every reply its X-Request-ID and Server-Timing."""

import logging
import secrets
from time import perf_counter

from starlette.datastructures import Headers
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from gradserve_core.errors import GradserveError
from gradserve_service.problems import problem_response

log = logging.getLogger("gradserve")


class Stopwatch:
    """Splits a request's time into named phases, in seconds."""

    def __init__(self) -> None:
        self._start = self._last = perf_counter()
        self.phases: dict[str, float] = {}

    def end(self, phase: str) -> None:
        now = perf_counter()
        self.phases[phase], self._last = now - self._last, now

    def header(self) -> str:
        phases = self.phases | {"total": perf_counter() - self._start}
        return ", ".join(f"{name};dur={seconds * 1000:.3f}" for name, seconds in phases.items())


class Tracing:
    def __init__(self, app: ASGIApp) -> None:
        self.app = app

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            await self.app(scope, receive, send)
            return
        request_id = Headers(scope=scope).get("x-request-id") or secrets.token_hex(16)
        stopwatch = scope["stopwatch"] = Stopwatch()
        started = False

        async def send_traced(message: Message) -> None:
            nonlocal started
            if message["type"] == "http.response.start":
                started = True
                message["headers"] = [
                    *message["headers"],
                    (b"x-request-id", request_id.encode("latin-1")),
                    (b"server-timing", stopwatch.header().encode()),
                ]
            await send(message)

        try:
            await self.app(scope, receive, send_traced)
        except Exception:
            # Starlette's own last resort sits outside this layer, so its reply would have no id.
            log.exception("Request %r failed", request_id)
            if not started:
                error = GradserveError("the server failed; its log has this request's id")
                await problem_response(error)(scope, receive, send_traced)
