"""A request and the reading of its reply, with no I/O."""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import httpx
import msgspec
from numpy.typing import NDArray

from gradserve import wire
from gradserve.replies import decode_tensors, read_tensors
from gradserve_core.errors import GradserveError, TransportError, quote

_ERRORS = {error.code: error for error in GradserveError.__subclasses__()}
# Of an answer that holds no tensors, no more than this is read.
MOST_TEXT_BYTES = 1 << 20
SMALL_BYTES = 16 * 1024


class Call(NamedTuple):
    """With a body, the result is what `pick` makes of the reply's tensors. Without, it is JSON."""

    method: str
    path: str
    body: wire.Body | None = None
    into: Mapping[str, NDArray[Any]] = {}
    pick: Callable[[Any], object] = dict

    @property
    def headers(self) -> dict[str, str]:
        if self.body is None:
            return {}
        return {"Content-Type": wire.MSGPACK, "Content-Length": str(self.body.size)}


class _Problem(msgspec.Struct):
    code: str
    detail: str
    field: str | None = None


class Reply:
    """Takes a response's body: fill the start of `space`, then call `filled`; or call `add`."""

    def __init__(self, call: Call, response: httpx.Response) -> None:
        self._call, self._response = call, response
        self._tensors: dict[str, NDArray[Any]] | None = None
        self._text = bytearray()
        self._reader = None
        self._spare = self.space = memoryview(bytearray(SMALL_BYTES))
        self._has_tensors = (
            response.is_success and response.headers.get("Content-Type") == wire.MSGPACK
        )
        length = response.headers.get("Content-Length", "")
        self.length = int(length) if length.isdecimal() else 0
        if self._has_tensors and (call.into or not 0 < self.length < SMALL_BYTES):
            self._reader = read_tensors(call.into)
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
        except (ValueError, KeyError) as error:
            raise self._foreign(repr(error)) from error

    def add(self, chunk: bytes) -> None:
        rest = memoryview(chunk)
        while rest:
            count = min(len(rest), len(self.space))
            self.space[:count], rest = rest[:count], rest[count:]
            self.filled(count)

    def result(self) -> Any:
        response = self._response
        if self._reader is not None:
            raise self._foreign("it was cut short")
        if self._has_tensors:
            try:
                return self._call.pick(
                    decode_tensors(self._text) if self._tensors is None else self._tensors
                )
            except (ValueError, KeyError) as error:
                raise self._foreign(repr(error)) from error
        try:
            if response.is_success and self._call.body is None:
                return msgspec.json.decode(self._text, type=dict[str, Any])
            problem = msgspec.json.decode(self._text, type=_Problem)
        except ValueError as error:
            raise self._foreign() from error
        kind = _ERRORS.get(problem.code, GradserveError)
        refusal = kind(problem.detail, problem.field, response.headers.get("X-Request-ID"))
        refusal.code, refusal.status = problem.code, response.status_code
        raise refusal

    def _foreign(self, why: str = "") -> TransportError:
        status = self._response.status_code
        why = why or quote(self._text[:80].decode(errors="replace"))
        detail = f"the answer, status {status}, is not gradserve's: {why}"
        failure = TransportError(detail, None, self._response.headers.get("X-Request-ID"))
        failure.status = status
        return failure
