"""The blocking client and the asyncio client, which send calls over httpx transports."""

import asyncio
import os
import time
from abc import abstractmethod
from collections.abc import Coroutine
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from typing import Any, Self, TypeAlias, TypeVar

from numpy.typing import NDArray

from gradserve.handles import Handle
from gradserve.http.async_pool import AsyncPool
from gradserve.http.attempts import Attempts
from gradserve.http.calls import Call, Dialogue, Parts, result_of
from gradserve.http.destination import DEFAULT_URL, Destination, Trust
from gradserve.http.progress import UNSHOWN, Progress
from gradserve.http.retries import Retries
from gradserve.http.transport import SocketTransport
from gradserve.keeping import Kept
from gradserve.remote import Info, Remote
from gradserve_core.errors import GradserveError
from gradserve_core.gradients import Gradient, Pair
from gradserve_core.parts import part_size

# While one part of a tensor is on the wire, others are checksummed or written to disk.
PARTS_AT_ONCE = 4

# With `keep`, a gradient is a handle instead.
Array: TypeAlias = NDArray[Any] | Any
Arrays: TypeAlias = tuple[Array | None, Array | None]
Result = TypeVar("Result")
Later: TypeAlias = Coroutine[Any, Any, Result]


class _Connected(Remote[Gradient, Pair, Info, Kept]):
    def __init__(
        self,
        url: str = DEFAULT_URL,
        api_key: str | None = None,
        *,
        timeout: float | None = 300.0,
        retries: int = 7,
        tls: Trust | None = None,
        progress: bool = False,
    ) -> None:
        """`url` starts with http://, https:// or unix://. GRADSERVE_URL is not read.

        `timeout` is the longest silence to wait through, in seconds, however long the transfer;
        None waits for ever. `retries` is how often a lost connection or a busy server is tried
        again. `tls` is a file of authorities to trust, or an SSLContext. `progress` shows a bar
        during long calls. A pickled client holds its `api_key`.
        """
        super().__init__()
        self._destination = Destination(url, api_key, timeout, tls)
        self._retries, self._progress = Retries(retries), progress
        # Each process has its own transport, so that a fork never reads its parent's replies.
        self._transports: dict[int, Any] = {}

    @abstractmethod
    def _new_transport(self) -> Any: ...

    def __getstate__(self) -> dict[str, Any]:
        """A pickled client keeps its key and its session, but none of its connections."""
        return vars(self) | {"_transports": {}}

    def _transport(self) -> Any:
        process = os.getpid()
        return self._transports.get(process) or self._transports.setdefault(
            process, self._new_transport()
        )

    def _attempts(self, call: Call) -> Attempts:
        return Attempts(call, self._destination, self._retries, self._progress)

    def _progress_of(self, parts: Parts) -> closing[Progress]:
        return closing(Progress.of_parts(parts) if self._progress else UNSHOWN)


class Client(_Connected[Array, Arrays, dict[str, Any], Handle]):
    """A connection to a gradserve server. Threads and forked processes may share one."""

    def _new_transport(self) -> SocketTransport:
        return SocketTransport(self._destination)

    def _perform(self, call: Call) -> Any:
        attempts, transport = self._attempts(call), self._transport()
        while True:
            with attempts as request_id:
                connection = transport.take()
                try:
                    connection.send(self._destination.head(call, request_id), call.body, attempts)
                    if call.pick and not call.into and (body := connection.usual_body(request_id)):
                        self._retries.has_answered = True
                        return result_of(call, body, request_id)
                    with connection.response() as response:
                        reply = attempts.reply(response.status, response.headers)
                        while count := response.readinto(reply.space):
                            reply.filled(count)
                            attempts.progress.moved(count)
                finally:
                    transport.give_back(connection)
                return reply.result()
            time.sleep(attempts.pause)

    def _converse(self, dialogue: Dialogue) -> Any:
        try:
            step = next(dialogue)
            while True:
                try:
                    result = self._perform(step) if isinstance(step, Call) else self._do_parts(step)
                except (GradserveError, KeyboardInterrupt, asyncio.CancelledError) as error:
                    step = dialogue.throw(error)
                else:
                    step = dialogue.send(result)
        except StopIteration as end:
            return end.value

    def _do_parts(self, parts: Parts) -> Any:
        def do(number: int) -> None:
            if call := parts.work(number):
                self._perform(call)
            progress.moved(part_size(parts.nbytes, number))

        with self._progress_of(parts) as progress, ThreadPoolExecutor(PARTS_AT_ONCE) as threads:
            # After an error or an interrupt, `map` cancels the parts that have not begun.
            for _ in threads.map(do, parts.numbers):
                pass

    def close(self) -> None:
        if transport := self._transports.pop(os.getpid(), None):
            transport.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()


class AsyncClient(_Connected[Later[Array], Later[Arrays], Later[dict[str, Any]], Later[Handle]]):
    """`Client` for asyncio: the same arguments and methods, awaited. Use it in one event loop."""

    def _new_transport(self) -> AsyncPool:
        return AsyncPool(self._destination)

    async def _perform(self, call: Call) -> Any:
        attempts = self._attempts(call)
        while True:
            with attempts as request_id:
                request = self._destination.request(call, request_id)
                async with self._transport().exchange(request, attempts) as response:
                    reply = attempts.reply(response.status_code, response.headers.raw)
                    async for chunk in response.stream:
                        reply.add(chunk)
                        attempts.progress.moved(len(chunk))
                return reply.result()
            await asyncio.sleep(attempts.pause)

    async def _converse(self, dialogue: Dialogue) -> Any:
        try:
            step = next(dialogue)
            while True:
                pending = self._perform(step) if isinstance(step, Call) else self._do_parts(step)
                try:
                    result = await pending
                except (GradserveError, KeyboardInterrupt, asyncio.CancelledError) as error:
                    step = dialogue.throw(error)
                else:
                    step = dialogue.send(result)
        except StopIteration as end:
            return end.value

    async def _do_parts(self, parts: Parts) -> None:
        async def do_some() -> None:
            for number in numbers:
                if call := await asyncio.to_thread(parts.work, number):
                    await self._perform(call)
                progress.moved(part_size(parts.nbytes, number))

        numbers = iter(parts.numbers)
        try:
            with self._progress_of(parts) as progress:
                async with asyncio.TaskGroup() as tasks:
                    for _ in range(PARTS_AT_ONCE):
                        tasks.create_task(do_some())
        except ExceptionGroup as errors:
            raise (first := errors.exceptions[0]) from first.__cause__

    async def aclose(self) -> None:
        if transport := self._transports.pop(os.getpid(), None):
            await transport.aclose()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *exception: object) -> None:
        await self.aclose()
