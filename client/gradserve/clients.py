"""Carries calls over httpx, with and without asyncio."""

from abc import abstractmethod
from collections.abc import Coroutine, Iterator, Mapping
from contextlib import aclosing, closing, contextmanager
from functools import cache
from http.cookiejar import CookieJar
from typing import Any, Generic, Self, TypeAlias, TypeVar, cast

import httpx
import numpy as np
from numpy.typing import NDArray

from gradserve.calls import Call, Reply
from gradserve.progress import Progress
from gradserve.transport import SocketTransport
from gradserve.wire import Body
from gradserve_core.errors import InvalidArgumentError, TransportError, quote
from gradserve_core.gradients import Gradient, Gradients, Pair, Task
from gradserve_core.operands import check_writable

DEFAULT_URL = "http://127.0.0.1:8000"
UNIX = "unix://"
CONNECT_TIMEOUT = 10.0

Array: TypeAlias = NDArray[Any]
Arrays: TypeAlias = tuple[Array | None, Array | None]
Info = TypeVar("Info")
Result = TypeVar("Result")
Later: TypeAlias = Coroutine[Any, Any, Result]


class _NoCookies(CookieJar):
    def extract_cookies(self, response: object, request: object) -> None:
        """The protocol has none, and looking for them shows in a small call."""


class _Remote(Gradients[Gradient, Pair], Generic[Gradient, Pair, Info]):
    def __init__(
        self,
        url: str = DEFAULT_URL,
        api_key: str | None = None,
        *,
        timeout: float | None = 300.0,
        progress: bool = False,
    ) -> None:
        """`url` starts with http://, https:// or unix://.

        `timeout` is the longest silence to wait through, in seconds, however long the transfer;
        None waits for ever. `progress` shows a bar during long calls.
        """
        socket_path = url.removeprefix(UNIX) if url.startswith(UNIX) else None
        base = _base_url("http://localhost" if socket_path else url)
        self._place = url if socket_path else base.copy_with(userinfo=b"")
        self._progress = progress
        self._headers, self._timeouts = _headers(api_key), _timeout(timeout).as_dict()
        # Parsing a URL anew would show in a small call's time.
        self._url = cache(lambda path: base.copy_with(path=f"{base.path.rstrip('/')}/{path}"))
        self._open(socket_path)

    def info(self) -> Info:
        """The server's version, device, ops and limits."""
        return cast(Info, self._perform(Call("GET", "info")))

    @abstractmethod
    def _open(self, socket_path: str | None) -> None: ...

    @abstractmethod
    def _perform(self, call: Call) -> Any: ...

    def _compute(self, task: Task) -> Any:
        for array in task.into.values():
            check_writable(array, np.ndarray)
        if len(task.into) == 2 and np.may_share_memory(*task.into.values()):
            raise InvalidArgumentError("into's two arrays overlap; give each its own", "into")
        body = Body(task.tensors, **task.options)
        return self._perform(Call("POST", f"grad/{task.op}", body, task.into, task.pick))

    def _request(self, call: Call, content: Any) -> httpx.Request:
        return httpx.Request(
            call.method,
            self._url(call.path),
            headers={**self._headers, **call.headers},
            content=content if call.body else None,
            extensions={"timeout": self._timeouts},
        )

    @contextmanager
    def _watching(self, call: Call) -> Iterator[Progress]:
        try:
            with Progress(call, self._progress) as progress:
                yield progress
        except (httpx.HTTPError, OSError) as error:
            cause = f"{type(error).__name__}: {error}"
            raise TransportError(f"no answer from {self._place}: {cause}") from error


class Client(_Remote[Array, Arrays, dict[str, Any]]):
    """A connection to a gradserve server. Threads may share one."""

    def _open(self, socket_path: str | None) -> None:
        self._http = httpx.Client(transport=SocketTransport(socket_path), cookies=_NoCookies())

    def _perform(self, call: Call) -> Any:
        with self._watching(call) as progress:
            request = self._request(call, progress.upload())
            with closing(self._http.send(request, stream=True)) as got:
                reply, readinto = Reply(call, got), got.extensions["readinto"]
                progress.expect(reply.length)
                while count := readinto(reply.space):
                    reply.filled(count)
                    progress.moved(count)
        return reply.result()

    def close(self) -> None:
        self._http.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()


class AsyncClient(_Remote[Later[Array], Later[Arrays], Later[dict[str, Any]]]):
    """`Client` for asyncio: the same arguments and methods, awaited. Use it in one event loop."""

    def _open(self, socket_path: str | None) -> None:
        transport = httpx.AsyncHTTPTransport(uds=socket_path)
        self._http = httpx.AsyncClient(transport=transport, cookies=_NoCookies())

    async def _perform(self, call: Call) -> Any:
        with self._watching(call) as progress:
            request = self._request(call, progress.async_upload())
            async with aclosing(await self._http.send(request, stream=True)) as got:
                reply = Reply(call, got)
                progress.expect(reply.length)
                async for chunk in got.aiter_raw():
                    reply.add(chunk)
                    progress.moved(len(chunk))
        return reply.result()

    async def aclose(self) -> None:
        await self._http.aclose()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *exception: object) -> None:
        await self.aclose()


def _base_url(url: str) -> httpx.URL:
    try:
        base = httpx.URL(url)
    except httpx.InvalidURL as error:
        raise InvalidArgumentError(f"url {quote(url)} is not valid: {error}", "url") from error
    if base.scheme not in ("http", "https") or not base.host:
        detail = f"url must look like {DEFAULT_URL} or {UNIX}/run/gradserve.sock, not {quote(url)}"
        raise InvalidArgumentError(detail, "url")
    return base


def _headers(api_key: str | None) -> Mapping[str, str]:
    # Gradients barely compress, so a proxy should not try.
    headers = {"Accept-Encoding": "identity"}
    if api_key:
        # Checked here because the HTTP library's own error would show the key.
        if not (api_key.isascii() and api_key.isprintable() and api_key == api_key.strip()):
            detail = "api_key must be printable ASCII, with no space or newline around it"
            raise InvalidArgumentError(detail, "api_key")
        headers["Authorization"] = f"Bearer {api_key}"
    return headers


def _timeout(seconds: float | None) -> httpx.Timeout:
    if seconds is not None and not 0 < seconds < 1e9:
        detail = f"timeout must be a positive number of seconds or None, not {seconds}"
        raise InvalidArgumentError(detail, "timeout")
    return httpx.Timeout(seconds, connect=min(CONNECT_TIMEOUT, seconds or CONNECT_TIMEOUT))
