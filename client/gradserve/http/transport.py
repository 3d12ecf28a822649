"""An httpx transport on plain sockets, which can read a reply straight into an array.

httpx's own transport reads 64 KiB at a time through a parser written in Python, and copies each
piece twice.
"""

import socket
from collections.abc import Iterator
from contextlib import suppress
from io import BufferedReader
from ssl import SSLEOFError, SSLWantReadError

import httpx

from gradserve.http.destination import Destination
from gradserve.http.responses import RawResponse
from gradserve.http.wire import SLICE_BYTES

MOST_IDLE_CONNECTIONS = 64
# A long upload checks this often for an early refusal, so that it need not send the rest.
SLICES_BETWEEN_CHECKS = 16


class SocketTransport(httpx.BaseTransport):
    """Holds one process's connections to one server. Threads may share it."""

    def __init__(self, destination: Destination) -> None:
        self._destination = destination
        self._idle: list[_Connection] = []

    def handle_request(self, request: httpx.Request) -> httpx.Response:
        connection = self._take_idle() or self._connect(request)
        try:
            is_fully_sent = connection.send(request)
            reply = RawResponse(connection.reader)
        except BaseException:
            connection.close()
            raise
        return httpx.Response(
            reply.status,
            headers=reply.headers,
            stream=_ReplyStream(reply, connection, self._idle if is_fully_sent else None),
            extensions={"readinto": reply.readinto},
        )

    def close(self) -> None:
        while connection := self._take_idle():
            connection.close()

    def _take_idle(self) -> "_Connection | None":
        with suppress(IndexError):
            # An idle connection has something to read only once the other end has closed it.
            while not (connection := self._idle.pop()).is_quiet():
                connection.close()
            return connection
        return None

    def _connect(self, request: httpx.Request) -> "_Connection":
        url, timeouts = request.url, request.extensions["timeout"]
        if self._destination.socket_path is not None:
            with socket.socket(socket.AF_UNIX) as local:
                local.settimeout(timeouts["connect"])
                local.connect(self._destination.socket_path)
                return _Connection(local.dup(), timeouts["read"])
        host, secure = url.raw_host.decode(), url.scheme == "https"
        address = (host, url.port or (443 if secure else 80))
        sock = socket.create_connection(address, timeouts["connect"])
        sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        if secure:
            sock = self._destination.tls.wrap_socket(sock, server_hostname=host)
        return _Connection(sock, timeouts["read"])


class _Connection:
    def __init__(self, sock: socket.socket, timeout: float | None) -> None:
        self._socket, self._timeout = sock, timeout
        sock.settimeout(timeout)
        self.reader: BufferedReader = sock.makefile("rb")

    def send(self, request: httpx.Request) -> bool:
        """Sends the request. Returns False if the peer answered or hung up before its end."""
        start = b"%s %s HTTP/1.1" % (request.method.encode(), request.url.raw_path)
        head = b"\r\n".join([start, *map(b": ".join, request.headers.raw), b"", b""])
        assert isinstance(request.stream, httpx.SyncByteStream)
        pieces = iter(request.stream)
        try:
            # The first piece holds the options and small tensors, so a small call is one packet.
            self._socket.sendall(head + next(pieces, b""))
            for number, piece in enumerate(pieces, 1):
                if number % SLICES_BETWEEN_CHECKS == 0 and self._has_answer():
                    return False
                self._socket.sendall(piece)
        except (ConnectionError, SSLEOFError):
            return False
        return True

    def is_quiet(self) -> bool:
        """Returns whether the connection is still open and has nothing to read."""
        self._socket.setblocking(False)
        with suppress(OSError):
            try:
                self._socket.recv(1)
            except (BlockingIOError, SSLWantReadError):
                self._socket.settimeout(self._timeout)
                return True
        return False

    def _has_answer(self) -> bool:
        self._socket.setblocking(False)
        try:
            return bool(self.reader.peek())
        except SSLWantReadError:
            return False
        finally:
            self._socket.settimeout(self._timeout)

    def close(self) -> None:
        # A socket's descriptor stays open until its reader is closed too.
        self.reader.close()
        self._socket.close()


class _ReplyStream(httpx.SyncByteStream):
    def __init__(
        self, reply: RawResponse, connection: _Connection, idle: list[_Connection] | None
    ) -> None:
        self._reply, self._connection, self._idle = reply, connection, idle

    def __iter__(self) -> Iterator[bytes]:
        space = memoryview(bytearray(SLICE_BYTES))
        while count := self._reply.readinto(space):
            yield bytes(space[:count])

    def close(self) -> None:
        idle = self._idle if self._reply.leaves_connection_usable else None
        if idle is not None and len(idle) < MOST_IDLE_CONNECTIONS:
            idle.append(self._connection)
        else:
            self._connection.close()
