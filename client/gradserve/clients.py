"""Carries calls over httpx, with and without asyncio."""

from abc import abstractmethod
from collections.abc import Coroutine, Iterator, Mapping
from contextlib import contextmanager
from typing import Any, Generic, Self, TypeAlias, TypeVar, cast

import httpx
from numpy.typing import NDArray

from gradserve.calls import Call, Reply, gradient_call, info_call
from gradserve_core.errors import InvalidArgumentError, TransportError, quote
from gradserve_core.gradients import Gradient, Gradients, Pair, Picker

DEFAULT_URL = "http://127.0.0.1:8000"
DEFAULT_TIMEOUT = 300.0
CONNECT_TIMEOUT = 10.0

Array: TypeAlias = NDArray[Any]
Arrays: TypeAlias = tuple[Array | None, Array | None]
Info = TypeVar("Info")
Result = TypeVar("Result")
Later: TypeAlias = Coroutine[Any, Any, Result]


class _Remote(Gradients[Gradient, Pair], Generic[Gradient, Pair, Info]):
    @abstractmethod
    def _perform(self, call: Call) -> Any: ...

    def _compute(
        self, op: str, tensors: Mapping[str, Any], options: Mapping[str, object], pick: Picker
    ) -> Any:
        return self._perform(gradient_call(op, tensors, options, pick))

    def info(self) -> Info:
        """The server's version, device, ops and limits."""
        return cast(Info, self._perform(info_call()))


class Client(_Remote[Array, Arrays, dict[str, Any]]):
    """A connection to a gradserve server. Threads may share one.

    `timeout` is the longest silence to wait through, in seconds; None waits for ever.
    """

    def __init__(
        self,
        url: str = DEFAULT_URL,
        api_key: str | None = None,
        *,
        timeout: float | None = DEFAULT_TIMEOUT,
    ) -> None:
        self._http = httpx.Client(**_httpx_options(url, api_key, timeout))

    def _perform(self, call: Call) -> Any:
        content: Any = call.body and call.body.slices()
        with (
            _transport_errors(self._http.base_url),
            self._http.stream(call.method, call.path, content=content, headers=call.headers) as got,
        ):
            reply = Reply(got)
            for chunk in got.iter_bytes():
                reply.add(chunk)
        return reply.result(call)

    def close(self) -> None:
        self._http.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()


class AsyncClient(_Remote[Later[Array], Later[Arrays], Later[dict[str, Any]]]):
    """`Client` for asyncio: the same arguments and methods, awaited. Use it in one event loop."""

    def __init__(
        self,
        url: str = DEFAULT_URL,
        api_key: str | None = None,
        *,
        timeout: float | None = DEFAULT_TIMEOUT,
    ) -> None:
        self._http = httpx.AsyncClient(**_httpx_options(url, api_key, timeout))

    async def _perform(self, call: Call) -> Any:
        content: Any = call.body and call.body.async_slices()
        stream = self._http.stream(call.method, call.path, content=content, headers=call.headers)
        with _transport_errors(self._http.base_url):
            async with stream as got:
                reply = Reply(got)
                async for chunk in got.aiter_bytes():
                    reply.add(chunk)
        return reply.result(call)

    async def aclose(self) -> None:
        await self._http.aclose()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *exception: object) -> None:
        await self.aclose()


def _httpx_options(url: str, api_key: str | None, timeout: float | None) -> dict[str, Any]:
    try:
        base = httpx.URL(url)
    except httpx.InvalidURL as error:
        raise InvalidArgumentError(f"url {quote(url)} is not valid: {error}", "url") from error
    if base.scheme not in ("http", "https") or not base.host:
        raise InvalidArgumentError(f"url must look like {DEFAULT_URL}, not {quote(url)}", "url")
    # Gradients barely compress, so a proxy should not try.
    headers = {"Accept-Encoding": "identity"}
    if api_key:
        # Checked here because httpx's own error would show the key.
        if not (api_key.isascii() and api_key.isprintable() and api_key == api_key.strip()):
            detail = "api_key must be printable ASCII, with no space or newline around it"
            raise InvalidArgumentError(detail, "api_key")
        headers["Authorization"] = f"Bearer {api_key}"
    if timeout is not None and not 0 < timeout < 1e9:
        detail = f"timeout must be a positive number of seconds or None, not {timeout}"
        raise InvalidArgumentError(detail, "timeout")
    connect = min(CONNECT_TIMEOUT, timeout or CONNECT_TIMEOUT)
    return {
        "base_url": base,
        "headers": headers,
        "timeout": httpx.Timeout(timeout, connect=connect),
    }


@contextmanager
def _transport_errors(url: httpx.URL) -> Iterator[None]:
    try:
        yield
    except httpx.HTTPError as error:
        place = url.copy_with(userinfo=b"")
        raise TransportError(f"no answer from {place}: {type(error).__name__}: {error}") from error
