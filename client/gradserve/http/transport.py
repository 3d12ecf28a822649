"""Sends requests on plain sockets, and can read a reply straight into an array.

httpx's own transport reads 64 KiB at a time through a parser written in Python, and copies each
piece twice.
"""

import re
import select
import socket
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from io import BufferedReader
from ssl import SSLEOFError, SSLWantReadError
from typing import cast

import httpx

from gradserve.http.destination import Destination
from gradserve.http.responses import RawResponse
from gradserve.http.vigil import Vigil
from gradserve.http.wire import Body

MOST_IDLE_CONNECTIONS = 64
# A long upload checks this often for an early refusal, so that it need not send the rest.
SLICES_BETWEEN_CHECKS = 16
BUFFERED_BYTES = 16 * 1024
# Copying a body this long is quicker than moving it tensor by tensor.
SMALL_BODY_BYTES = 256 * 1024
_USUAL_HEAD = re.compile(
    rb"HTTP/1\.1 200 OK\r\n(?:date: .*\n)?content-type: application/msgpack\r\n"
    rb"content-length: (\d{1,9})\r\nx-request-id: .*\nserver-timing: (.*)\n"
    rb"x-gradserve-protocol: .*\nx-call-id: (.{32})\r\n\r\n"
)


class SocketTransport:
    """Holds one process's connections to one server. Threads may share it."""

    def __init__(self, destination: Destination) -> None:
        self._destination = destination
        self._idle: list[Connection] = []

    def take(self) -> "Connection":
        """Returns a connection, which the caller must `give_back`."""
        return self._take_idle() or self._connect(self._destination.base)

    def give_back(self, connection: "Connection") -> None:
        if connection.is_reusable and len(self._idle) < MOST_IDLE_CONNECTIONS:
            self._idle.append(connection)
        else:
            connection.close()

    def close(self) -> None:
        while connection := self._take_idle():
            connection.close()

    def _take_idle(self) -> "Connection | None":
        try:
            # An idle connection has something to read only once the other end has closed it.
            while not (connection := self._idle.pop()).is_quiet():
                connection.close()
        except IndexError:
            return None
        return connection

    def _connect(self, url: httpx.URL) -> "Connection":
        timeouts = self._destination.timeouts
        if self._destination.socket_path is not None:
            with socket.socket(socket.AF_UNIX) as local:
                local.settimeout(timeouts["connect"])
                local.connect(self._destination.socket_path)
                return Connection(local.dup(), timeouts["read"])
        host, secure = url.raw_host.decode(), url.scheme == "https"
        address = (host, url.port or (443 if secure else 80))
        sock = socket.create_connection(address, timeouts["connect"])
        sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        if secure:
            sock = self._destination.tls.wrap_socket(sock, server_hostname=host)
        return Connection(sock, timeouts["read"])


class Connection:
    def __init__(self, sock: socket.socket, timeout: float | None) -> None:
        self._socket, self._timeout = sock, timeout
        sock.settimeout(timeout)
        self._reader = cast(BufferedReader, sock.makefile("rb", BUFFERED_BYTES))
        # Windows has no poll.
        self._watch = select.poll() if hasattr(select, "poll") else None
        if self._watch:
            self._watch.register(sock, select.POLLIN)
        self._vigil = Vigil(sock)
        self._is_sent = self.is_reusable = False

    def send(self, head: bytes, body: Body | None, pieces: Iterable[bytes]) -> None:
        """Stops early if the peer answers or hangs up. `pieces` has the body, in slices."""
        self._is_sent = self.is_reusable = False
        try:
            if body and body.size <= SMALL_BODY_BYTES:
                self._socket.sendall(b"".join([head, *body.parts]))
            else:
                # The first piece holds the options and small tensors.
                self._socket.sendall(head + next(pieces := iter(pieces), b""))
                for number, piece in enumerate(pieces, 1):
                    if number % SLICES_BETWEEN_CHECKS == 0 and self._has_answer():
                        return
                    self._socket.sendall(piece)
        except (ConnectionError, SSLEOFError):
            return
        self._is_sent = True

    def usual_body(self, request_id: str) -> memoryview | None:
        """Reads a small reply, if its head is just what a server sends to a call that succeeds.

        Any other is left for `response`, whose parsing would take a fifth of a small call.
        """
        if self._watch:
            self._vigil.keep(self._watch.poll)
        found = _USUAL_HEAD.match(self._reader.peek())
        if (
            not found
            or found[3] != request_id.encode()
            or (size := int(found[1])) > SMALL_BODY_BYTES
        ):
            return None
        self._vigil.note_reply(found[2])
        start = found.end()
        if len(reply := self._reader.read(start + size)) < start + size:
            raise httpx.RemoteProtocolError("the answer was cut short")
        self.is_reusable = self._is_sent
        return memoryview(reply)[start:]

    @contextmanager
    def response(self) -> Iterator[RawResponse]:
        """The connection can be used again if the block reads the response to its end."""
        yield (response := RawResponse(self._reader))
        self.is_reusable = self._is_sent and response.leaves_connection_usable

    def is_quiet(self) -> bool:
        """Returns whether the connection is still open and has nothing to read."""
        if self._watch and not self._watch.poll(0):
            return True
        # Under TLS, what has arrived may be no data.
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
            return bool(self._reader.peek())
        except SSLWantReadError:
            return False
        finally:
            self._socket.settimeout(self._timeout)

    def close(self) -> None:
        # A socket's descriptor stays open until its reader is closed too.
        self._reader.close()
        self._socket.close()
