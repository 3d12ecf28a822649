"""Reads one HTTP/1.1 response. http.client's header parser would take 10% of a small call."""

from io import BufferedReader

import httpx

LONGEST_LINE = 64 * 1024
MOST_HEADERS = 100


class RawResponse:
    """Reads the head at once, and the body through `readinto`."""

    def __init__(self, stream: BufferedReader) -> None:
        self.stream = stream
        self.status = 100
        while self.status < 200:
            version, status, *_ = [*self._line().split(), b"", b""]
            self.status, self.headers = _number(status), self._headers()
        found = {name.lower(): value.lower() for name, value in self.headers}
        self._chunked, length = b"transfer-encoding" in found, found.get(b"content-length")
        if self.status in (204, 304):
            # These never have a body, whatever their headers say of one.
            self._chunked, length = False, b"0"
        # This many bytes are left of the body, or of the current chunk. It is None if the body runs
        # until the connection closes.
        self._left = 0 if self._chunked else None if length is None else _number(length)
        options = b",".join(value for name, value in self.headers if name.lower() == b"connection")
        closes = b"close" in map(bytes.strip, options.lower().split(b","))
        self._keeps_alive = version == b"HTTP/1.1" and not closes

    @property
    def leaves_connection_usable(self) -> bool:
        return self._keeps_alive and self._left == 0 and not self._chunked

    def readinto(self, view: memoryview) -> int:
        """Reads what has arrived into the view. Returns the count, which is 0 at the body's end."""
        if self._chunked and not self._left:
            # All but the first chunk follow the line end that closes the one before.
            self._left = _number((self._line() or self._line()).partition(b";")[0], 16)
            if not self._left:
                self._chunked = False
                self._headers()
        if self._left == 0:
            return 0
        count = self.stream.readinto1(view[: self._left])
        if self._left is not None:
            if not count:
                raise httpx.RemoteProtocolError("the answer was cut short")
            self._left -= count
        return count

    def _headers(self) -> list[tuple[bytes, bytes]]:
        headers = []
        while line := self._line():
            name, _, value = line.partition(b":")
            headers.append((name, value.strip()))
            if len(headers) > MOST_HEADERS:
                raise httpx.RemoteProtocolError("the answer has too many headers")
        return headers

    def _line(self) -> bytes:
        line = self.stream.readline(LONGEST_LINE)
        if not line.endswith(b"\n"):
            raise httpx.RemoteProtocolError("the connection closed, or the answer is not HTTP")
        return line.rstrip()


def _number(text: bytes, base: int = 10) -> int:
    try:
        if (number := int(text, base)) >= 0:
            return number
    except ValueError:
        pass
    raise httpx.RemoteProtocolError(f"the answer is not HTTP: {text[:40]!r} should be a number")
