"""Pools `AsyncClient`'s connections.

httpx's own pool looks at every waiting request and every connection whenever one changes, so a
thousand calls at once take minutes. Here each connection has a transport to itself.
"""

import asyncio
from collections.abc import AsyncIterator
from contextlib import aclosing, asynccontextmanager

import httpx

from gradserve.http.destination import Destination, Request

MOST_CONNECTIONS = 100


class AsyncPool:
    """Holds one event loop's connections to one server. Calls past the limit wait in order."""

    def __init__(self, destination: Destination) -> None:
        self._destination = destination
        self._free = asyncio.Semaphore(MOST_CONNECTIONS)
        self._idle: list[httpx.AsyncHTTPTransport] = []
        self._all: list[httpx.AsyncHTTPTransport] = []

    @asynccontextmanager
    async def exchange(
        self, head: Request, body: httpx.AsyncByteStream
    ) -> AsyncIterator[httpx.Response]:
        options = {"timeout": self._destination.timeouts}
        request = httpx.Request(*head[:2], headers=head.headers, stream=body, extensions=options)
        async with self._free:
            transport = self._idle.pop() if self._idle else self._new_transport()
            try:
                async with aclosing(await transport.handle_async_request(request)) as response:
                    yield response
            finally:
                self._idle.append(transport)

    async def aclose(self) -> None:
        for transport in self._all:
            await transport.aclose()

    def _new_transport(self) -> httpx.AsyncHTTPTransport:
        destination = self._destination
        self._all.append(httpx.AsyncHTTPTransport(destination.tls, uds=destination.socket_path))
        return self._all[-1]
