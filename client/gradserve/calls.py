"""A request and the reading of its reply, with no I/O."""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import httpx
import msgspec
import numpy as np
from numpy.typing import NDArray

from gradserve import wire
from gradserve.replies import decode_reply, read_reply
from gradserve_core.errors import GradserveError, TransportError, UnknownRefError, quote

_ERRORS = {error.code: error for error in GradserveError.__subclasses__()}
# Of an answer that holds no tensors, no more than this is read.
MOST_TEXT_BYTES = 1 << 20
_MISREADINGS = (ValueError, LookupError, TypeError, AttributeError)
SMALL_BYTES = 16 * 1024
LONGEST_RETRY_AFTER = 60


class Call(NamedTuple):
    """The result is what `pick` makes of a msgpack reply. Without a `pick`, the reply is JSON."""

    method: str
    path: str
    body: wire.Body | None = None
    into: Mapping[str, NDArray[Any]] = {}
    pick: Callable[[Any], object] | None = None
    session: str = ""

    @property
    def headers(self) -> list[tuple[bytes, bytes]]:
        session = [(b"X-Session-ID", self.session.encode())] if self.session else []
        if self.body is None:
            return session
        return [
            (b"Content-Type", wire.MSGPACK.encode()),
            (b"Content-Length", b"%d" % self.body.size),
            *session,
        ]

    @property
    def overwrites_its_body(self) -> bool:
        """If so, a reply that broke off has spoilt what another try would send."""
        parts = self.body.parts if self.body else []
        return any(np.may_share_memory(a, part) for a in self.into.values() for part in parts)


class _Problem(msgspec.Struct):
    code: str
    detail: str
    field: str | None = None


class Reply:
    """Takes a response's body: fill the start of `space`, then call `filled`; or call `add`."""

    def __init__(self, call: Call, response: httpx.Response, request_id: str) -> None:
        self._call, self._status = call, response.status_code
        self._headers = headers = dict(response.headers.multi_items())
        self._tensors: Any = None
        self._text = bytearray()
        self._reader = None
        self._spare = self.space = memoryview(bytearray(SMALL_BYTES))
        self._has_tensors = self._status == 200 and headers.get("content-type") == wire.MSGPACK
        self.length = _whole_number(headers.get("content-length", "")) or 0
        # Without an id it is not gradserve's answer at all, which its text will show.
        echo = headers.get("x-request-id", "" if self._has_tensors else request_id)
        if echo != request_id:
            raise self._foreign(f"its X-Request-ID is {quote(echo)}, not this call's {request_id}")
        if self._has_tensors and (call.into or not 0 < self.length < SMALL_BYTES):
            self._reader = read_reply(call.into)
            self.space = next(self._reader)

    def filled(self, count: int) -> None:
        if self._reader is None:
            self._text += self.space[:count]
            if len(self._text) > MOST_TEXT_BYTES:
                raise self._foreign()
            return
        self.space = self.space[count:]
        try:
            while not self.space:
                self.space = next(self._reader)
        except StopIteration as end:
            self._tensors, self._reader, self.space = end.value, None, self._spare
        except GradserveError:
            raise
        except _MISREADINGS as error:
            raise self._foreign(repr(error)) from error

    def add(self, chunk: bytes) -> None:
        rest = memoryview(chunk)
        while rest:
            count = min(len(rest), len(self.space))
            self.space[:count], rest = rest[:count], rest[count:]
            self.filled(count)

    def result(self) -> Any:
        if self._reader is not None:
            raise self._foreign("it was cut short")
        if self._has_tensors and self._call.pick:
            try:
                return self._call.pick(
                    decode_reply(self._text) if self._tensors is None else self._tensors
                )
            except _MISREADINGS as error:
                raise self._foreign(repr(error)) from error
        if self._status == 204 and self._call.method == "DELETE":
            return None
        try:
            if self._status == 200 and self._call.pick is None:
                return msgspec.json.decode(self._text, type=dict[str, Any])
            problem = msgspec.json.decode(self._text, type=_Problem)
        except ValueError as error:
            raise self._foreign() from error
        # Gone is what was asked for, and a retry finds it so.
        if problem.code == UnknownRefError.code and self._call.method == "DELETE":
            return None
        refusal = _ERRORS.get(problem.code, GradserveError)(problem.detail, problem.field)
        refusal.code = problem.code
        raise self._describe(refusal)

    def _foreign(self, why: str = "") -> GradserveError:
        why = why or quote(self._text[:80].decode(errors="replace"))
        detail = f"the answer, status {self._status}, is not gradserve's: {why}"
        return self._describe(TransportError(detail))

    def _describe(self, error: GradserveError) -> GradserveError:
        error.status, error.request_id = self._status, self._headers.get("x-request-id")
        seconds = _whole_number(self._headers.get("retry-after", ""))
        error.retry_after = seconds and min(seconds, LONGEST_RETRY_AFTER)
        return error


def _whole_number(text: str) -> int | None:
    return int(text) if text.isdecimal() and len(text) < 20 else None
