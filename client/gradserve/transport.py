"""An httpx transport on plain sockets, which can read a reply straight into an array.

httpx's own reads 64 KiB at a time through a parser written in Python, and copies each piece twice.
"""

import os
import socket
from collections.abc import Iterator
from contextlib import suppress
from functools import cached_property
from http.client import HTTPResponse
from ssl import SSLContext, SSLEOFError, SSLWantReadError

import httpx

from gradserve.wire import SLICE_BYTES

MOST_IDLE_CONNECTIONS = 64
# Up to this much of the body goes out with the head, so a small request is one packet.
WITH_HEAD_BYTES = 64 * 1024


class SocketTransport(httpx.BaseTransport):
    """For one server, at `socket_path` if given. Threads may share it."""

    def __init__(self, socket_path: str | None) -> None:
        self._socket_path = socket_path
        # By process: a forked child must not read its parent's replies.
        self._idle: dict[int, list[socket.socket]] = {}

    def handle_request(self, request: httpx.Request) -> httpx.Response:
        timeouts, idle = request.extensions["timeout"], self._idle.setdefault(os.getpid(), [])
        connection = _still_open(idle) or self._connect(request.url, timeouts["connect"])
        try:
            connection.settimeout(timeouts["read"])
            # A server or proxy may refuse and hang up before the body's end. Its answer says why.
            with suppress(BrokenPipeError, ConnectionResetError, SSLEOFError):
                _send(connection, request)
            reply = HTTPResponse(connection, method=request.method)
            reply.begin()
        except BaseException:
            connection.close()
            raise
        return httpx.Response(
            reply.status,
            headers=reply.getheaders(),
            stream=_ReplyStream(reply, connection, idle),
            extensions={"readinto": reply.readinto},
        )

    def close(self) -> None:
        for connection in self._idle.pop(os.getpid(), []):
            connection.close()

    def _connect(self, url: httpx.URL, timeout: float | None) -> socket.socket:
        if self._socket_path is not None:
            with socket.socket(socket.AF_UNIX) as local:
                local.connect(self._socket_path)
                return local.dup()
        host, secure = url.raw_host.decode(), url.scheme == "https"
        connection = socket.create_connection((host, url.port or (443 if secure else 80)), timeout)
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        return self._tls.wrap_socket(connection, server_hostname=host) if secure else connection

    @cached_property
    def _tls(self) -> SSLContext:
        return httpx.create_ssl_context()


def _still_open(idle: list[socket.socket]) -> socket.socket | None:
    with suppress(IndexError):
        while True:
            connection = idle.pop()
            connection.setblocking(False)
            # An idle connection has something to read only once the other end has closed it.
            with suppress(OSError):
                try:
                    connection.recv(1)
                except (BlockingIOError, SSLWantReadError):
                    return connection
            connection.close()
    return None


def _send(connection: socket.socket, request: httpx.Request) -> None:
    start = b"%s %s HTTP/1.1" % (request.method.encode(), request.url.raw_path)
    head = b"\r\n".join([start, *map(b": ".join, request.headers.raw), b"", b""])
    assert isinstance(request.stream, httpx.SyncByteStream)
    pieces = iter(request.stream)
    first = next(pieces, b"")
    connection.sendall(head + first[:WITH_HEAD_BYTES])
    if len(first) > WITH_HEAD_BYTES:
        connection.sendall(first[WITH_HEAD_BYTES:])
    for piece in pieces:
        connection.sendall(piece)


class _ReplyStream(httpx.SyncByteStream):
    def __init__(
        self, reply: HTTPResponse, connection: socket.socket, idle: list[socket.socket]
    ) -> None:
        self._reply, self._connection, self._idle = reply, connection, idle

    def __iter__(self) -> Iterator[bytes]:
        while piece := self._reply.read(SLICE_BYTES):
            yield piece

    def close(self) -> None:
        # http.client closes a reply when it has been read to its end, or has been cut short.
        whole = self._reply.isclosed() and not self._reply.length and not self._reply.will_close
        if whole and len(self._idle) < MOST_IDLE_CONNECTIONS:
            self._idle.append(self._connection)
        else:
            self._reply.close()
            self._connection.close()
