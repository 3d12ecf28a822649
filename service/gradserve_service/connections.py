"""uvicorn's HTTP connection, made to read a long body straight into the buffer that it is for.

By itself uvicorn copies each piece four times, and pauses the socket after each.
"""

import asyncio
from typing import Any

import httptools
from starlette.types import Scope
from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol

# Shared, since each read is parsed before the next one starts.
_SCRATCH = memoryview(bytearray(128 * 1024))


class Connection(asyncio.BufferedProtocol):
    """It holds uvicorn's protocol, because uvloop lends no buffers to a subclass of that."""

    def __init__(self, app_state: dict[str, Any], **arguments: Any) -> None:
        self._http = HttpToolsProtocol(app_state={**app_state, "connection": self}, **arguments)
        self._unfilled: memoryview | None = None

    @staticmethod
    def of(scope: Scope) -> "Connection | None":
        """None under another server."""
        connection: Connection | None = scope.get("state", {}).get("connection")
        return connection

    def divert(self, rest: memoryview) -> None:
        """Has the body's rest, exactly that long, land in `rest`. `receive` then tells its end."""
        self._unfilled = rest

    def get_buffer(self, sizehint: int) -> memoryview:
        return self._unfilled or _SCRATCH

    def buffer_updated(self, nbytes: int) -> None:
        if self._unfilled is None:
            self._http.data_received(_SCRATCH[:nbytes])  # type: ignore[arg-type]
            return
        self._unfilled = self._unfilled[nbytes:] or None
        if self._unfilled is None:
            # The old parser is still waiting for the bytes that went past it.
            self._http.parser = httptools.HttpRequestParser(self._http)
            self._http.on_message_complete()

    def connection_made(self, transport: Any) -> None:
        self._http.connection_made(transport)

    def connection_lost(self, exc: Exception | None) -> None:
        self._unfilled = None
        self._http.connection_lost(exc)

    def pause_writing(self) -> None:
        self._http.pause_writing()

    def resume_writing(self) -> None:
        self._http.resume_writing()
