"""An httpx transport on plain sockets, which can read a reply straight into an array.

httpx's own reads 64 KiB at a time through a parser written in Python, and copies each piece twice.
"""

import os
import socket
from collections.abc import Iterator
from contextlib import suppress
from functools import cached_property
from ssl import SSLContext, SSLEOFError, SSLWantReadError

import httpx

from gradserve.responses import RawResponse
from gradserve.wire import SLICE_BYTES

MOST_IDLE_CONNECTIONS = 64


class SocketTransport(httpx.BaseTransport):
    """For one server, at `socket_path` if given. Threads may share it."""

    def __init__(self, socket_path: str | None) -> None:
        self._socket_path = socket_path
        # By process: a forked child must not read its parent's replies.
        self._idle: dict[int, list[socket.socket]] = {}

    def handle_request(self, request: httpx.Request) -> httpx.Response:
        timeouts, idle = request.extensions["timeout"], self._idle.setdefault(os.getpid(), [])
        connection = _still_open(idle) or self._connect(request.url, timeouts["connect"])
        reader = connection.makefile("rb")
        try:
            connection.settimeout(timeouts["read"])
            # A server or proxy may refuse and hang up before the body's end. Its answer says why.
            with suppress(BrokenPipeError, ConnectionResetError, SSLEOFError):
                _send(connection, request)
            reply = RawResponse(reader)
        except BaseException:
            reader.close()
            connection.close()
            raise
        return httpx.Response(
            reply.status,
            headers=reply.headers,
            stream=_ReplyStream(reply, connection, idle),
            extensions={"readinto": reply.readinto},
        )

    def close(self) -> None:
        for connection in self._idle.pop(os.getpid(), []):
            connection.close()

    def _connect(self, url: httpx.URL, timeout: float | None) -> socket.socket:
        if self._socket_path is not None:
            with socket.socket(socket.AF_UNIX) as local:
                local.settimeout(timeout)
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
    # The first piece holds the options and any small tensors, so a small request is one packet.
    connection.sendall(head + next(pieces, b""))
    for piece in pieces:
        connection.sendall(piece)


class _ReplyStream(httpx.SyncByteStream):
    def __init__(
        self, reply: RawResponse, connection: socket.socket, idle: list[socket.socket]
    ) -> None:
        self._reply, self._connection, self._idle = reply, connection, idle

    def __iter__(self) -> Iterator[bytes]:
        space = memoryview(bytearray(SLICE_BYTES))
        while count := self._reply.readinto(space):
            yield bytes(space[:count])

    def close(self) -> None:
        # A socket's descriptor stays open until its reader is closed too.
        self._reply.stream.close()
        if self._reply.leaves_connection_usable and len(self._idle) < MOST_IDLE_CONNECTIONS:
            self._idle.append(self._connection)
        else:
            self._connection.close()
