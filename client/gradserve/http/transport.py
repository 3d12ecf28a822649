"""Sends requests on plain sockets, and can read a reply straight into an array.

httpx's own transport reads 64 KiB at a time through a parser written in Python, and copies each
piece twice.
"""

import socket
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from io import BufferedReader
from ssl import SSLEOFError, SSLWantReadError

import httpx

from gradserve.http.destination import Destination, Request
from gradserve.http.responses import RawResponse

MOST_IDLE_CONNECTIONS = 64
# A long upload checks this often for an early refusal, so that it need not send the rest.
SLICES_BETWEEN_CHECKS = 16


class SocketTransport:
    """Holds one process's connections to one server. Threads may share it."""

    def __init__(self, destination: Destination) -> None:
        self._destination = destination
        self._idle: list[_Connection] = []

    @contextmanager
    def exchange(self, request: Request, body: Iterable[bytes]) -> Iterator[RawResponse]:
        """The connection is used again if the block reads the response to its end."""
        connection, is_reusable = self._take_idle() or self._connect(request.url), False
        try:
            is_fully_sent = connection.send(request, iter(body))
            yield (response := RawResponse(connection.reader))
            is_reusable = is_fully_sent and response.leaves_connection_usable
        finally:
            if is_reusable and len(self._idle) < MOST_IDLE_CONNECTIONS:
                self._idle.append(connection)
            else:
                connection.close()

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

    def _connect(self, url: httpx.URL) -> "_Connection":
        timeouts = self._destination.timeouts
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

    def send(self, request: Request, pieces: Iterator[bytes]) -> bool:
        """Sends the request. Returns False if the peer answered or hung up before its end."""
        start = b"%s %s HTTP/1.1" % (request.method.encode(), request.url.raw_path)
        head = b"\r\n".join([start, *map(b": ".join, request.headers), b"", b""])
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
