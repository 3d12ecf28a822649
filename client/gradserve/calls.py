"""A request and the reading of its reply, with no I/O."""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import httpx
import msgspec
from numpy.typing import NDArray

from gradserve import wire
from gradserve_core.errors import GradserveError, TransportError, quote
from gradserve_core.gradients import Picker

_ERRORS = {error.code: error for error in GradserveError.__subclasses__()}


class Call(NamedTuple):
    method: str
    path: str
    body: wire.Body | None
    read: Callable[[memoryview], Any]

    @property
    def headers(self) -> dict[str, str]:
        if self.body is None:
            return {}
        return {"Content-Type": wire.MSGPACK, "Content-Length": str(self.body.size)}


def info_call() -> Call:
    return Call("GET", "info", None, lambda body: msgspec.json.decode(body, type=dict[str, Any]))


def gradient_call(
    op: str,
    tensors: Mapping[str, NDArray[Any]],
    options: Mapping[str, object],
    pick: Picker,
) -> Call:
    body = wire.Body(tensors, **options)
    return Call("POST", f"grad/{op}", body, lambda reply: pick(wire.decode_tensors(reply)))


class _Problem(msgspec.Struct):
    code: str
    detail: str
    field: str | None = None


class Reply:
    """Gathers a response's body in one buffer, which the arrays returned are views of."""

    def __init__(self, response: httpx.Response) -> None:
        self._response = response
        self._body = wire.Inbox(int(response.headers.get("Content-Length", 0)))
        self.add = self._body.add

    def result(self, call: Call) -> Any:
        response, body = self._response, self._body.view()
        request_id = response.headers.get("X-Request-ID")
        try:
            if response.is_success:
                return call.read(body)
            problem = msgspec.json.decode(body, type=_Problem)
        except (ValueError, KeyError) as error:
            start = quote(bytes(body[:80]).decode(errors="replace"))
            detail = f"the answer, status {response.status_code}, is not gradserve's: {start}"
            failure = TransportError(detail, None, request_id)
            failure.status = response.status_code
            raise failure from error
        refusal = _ERRORS.get(problem.code, GradserveError)(
            problem.detail, problem.field, request_id
        )
        refusal.code, refusal.status = problem.code, response.status_code
        raise refusal
