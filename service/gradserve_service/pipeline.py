"""Takes each tensor request through its stages: read, decode and check, admit, execute, encode."""

from collections import defaultdict
from contextlib import suppress
from functools import partial
from typing import Any

import anyio

from gradserve_compiler.planner import NotPlannedError
from gradserve_compiler.worker import NeedsProcessError
from gradserve_core.errors import (
    BusyError,
    DeadlineExceededError,
    DeviceLostError,
    InvalidArgumentError,
    TooLargeError,
)
from gradserve_kernels.runtime.job import total_bytes
from gradserve_service import deadlines, stages
from gradserve_service.checking import Check, CheckedRequest, Received
from gradserve_service.codec.encodings import (
    Encoding,
    encoding_asked_for,
    encoding_for,
)
from gradserve_service.execution.admission import Claim, Memory
from gradserve_service.execution.executor import Runnable
from gradserve_service.execution.planning import PlanningProcesses
from gradserve_service.execution.tracebacks import drop_tracebacks
from gradserve_service.http.exchange import Exchange
from gradserve_service.http.loop_turns import LoopTurns
from gradserve_service.http.transfers import Transfer
from gradserve_service.logs import log
from gradserve_service.service import Service
from gradserve_service.store.tensors import Lease

# A body this small needs no claim before it is read, since the connection buffers that much.
UNCLAIMED_BYTES = 64 * 1024
# Checking holds the GIL, so more threads for one key would only slow the other keys down.
CHECKERS_PER_KEY = 2


class Pipeline:
    def __init__(self, service: Service) -> None:
        self._service, self._settings = service, service.settings
        self._loop_turns, self._planning = LoopTurns(), PlanningProcesses(self._settings)
        self._check_limiters: defaultdict[int, anyio.CapacityLimiter] = defaultdict(
            lambda: anyio.CapacityLimiter(CHECKERS_PER_KEY)
        )

    async def answer(self, check: Check, exchange: Exchange) -> None:
        service = self._service
        service.lifecycle.check_open()
        has_body = exchange.scope["method"] == "POST"
        encoding = (encoding_for if has_body else encoding_asked_for)(exchange.headers)
        if exchange.scope["query_string"]:
            raise InvalidArgumentError("arguments go in the body, not in the URL")
        try:
            with (
                service.admission.enter(exchange.key) as claim,
                Lease(service.store, exchange.key) as lease,
                Transfer(exchange, self._settings.stall_seconds) as transfer,
            ):
                parts = await self._reply(check, encoding, exchange, transfer, claim, lease)
                if lease.donated:
                    await self._free(lease.donated)
                claim.shrink(Memory(min(claim.held.host, size := sum(map(len, parts)))))
                if size > UNCLAIMED_BYTES:
                    await self._loop_turns.take(exchange.key, size)
                # A copy that ended well may still have come from a device that was failing.
                service.lifecycle.check_device()
                await transfer.write(encoding.media_type, parts)
        except MemoryError as error:
            details = {"request_id": exchange.request_id, "cause": str(error)}
            log.warning("out of memory", extra=details)
            raise BusyError("the server has no memory free for this request") from error
        except DeviceLostError as error:
            service.lifecycle.lose_device(error.detail)
            raise

    async def _reply(
        self,
        check: Check,
        encoding: Encoding,
        exchange: Exchange,
        transfer: Transfer,
        claim: Claim,
        lease: Lease,
    ) -> list[Any]:
        service, length = self._service, int(exchange.headers.get("content-length", 0))
        # A body past the limit is refused unread, so it must not cost its key a long wait.
        size = length if length <= self._settings.max_request_bytes else 0
        await self._loop_turns.take(exchange.key, size)
        body = await transfer.read(
            length, partial(self._body_buffer, encoding, exchange, claim, length)
        )
        exchange.end_phase("receive")
        async with service.receipts.of(exchange, body) as receipt:
            if receipt.stored:
                lease.renew(receipt.refs)
            if receipt.encoded:
                return [receipt.encoded]
            if receipt.reply is not None:
                return encoding.encode(receipt.reply)
            received = Received(body, encoding, lease, False)
            request = await self._check(check, received, claim, transfer)
            if request.kept and not receipt.stored:
                types = [request.outputs[name] for name in request.kept]
                await service.programs.make_room(claim.key, types)
            held = max(claim.held.host, len(body))
            total = stages.memory_for(service, request, encoding, held, receipt)
            try:
                done = await self._execute(request, encoding, exchange, transfer, claim, total)
            except DeadlineExceededError:
                raise deadlines.stopped_error(request, self._settings.deadline_seconds) from None
            if request.hold:
                return encoding.encode(await request.hold(done))
            return stages.commit(service, request, done, encoding, lease, receipt)

    async def _free(self, arrays: list[Any]) -> None:
        """Lets go of donated arrays. On a GPU that may wait for other requests' kernels."""
        is_alone = self._service.admission.in_flight == 1
        if is_alone and total_bytes(arrays) <= stages.FREED_ON_THE_LOOP:
            arrays.clear()
        else:
            await anyio.to_thread.run_sync(arrays.clear)

    async def _check(
        self, check: Check, received: Received, claim: Claim, transfer: Transfer
    ) -> CheckedRequest:
        """Checks the request on the event loop if that is quick, and otherwise on a thread.

        Long bodies and new graphs go to the thread, so that they delay no other request. A long
        graph that is new, or a program to compile, goes on to a process.
        """
        if received.encoding.is_light(received.body):
            with suppress(NotPlannedError):
                return check(received)
        transfer.watch_for_disconnect()

        async def on_thread(**changes: Any) -> CheckedRequest:
            given, limiter = received._replace(**changes), self._check_limiters[claim.key]
            try:
                return await anyio.to_thread.run_sync(check, given, limiter=limiter)
            except NeedsProcessError as needed:
                # From Python 3.12 on, its frames would keep this whole request's tensors alive.
                drop_tracebacks(needed)
                raise

        with suppress(NeedsProcessError):
            return await on_thread(may_plan=True)
        async with self._planning.turn_of(claim.key):
            # The request that had the turn before may have made this very plan.
            try:
                return await on_thread(may_plan=True)
            except NeedsProcessError as needed:
                planned = await self._planning.plan(needed, claim)
            return await on_thread(may_plan=True, planned=planned)

    async def _execute(
        self,
        request: CheckedRequest,
        encoding: Encoding,
        exchange: Exchange,
        transfer: Transfer,
        claim: Claim,
        total: Memory,
    ) -> Any:
        """Returns what `stages.run` does."""
        service = self._service

        async def prepare() -> None:
            # Device memory is claimed only now, so that queued jobs keep none from other keys.
            await claim.grow(total)
            transfer.check_peer()

        run = partial(stages.run, service, request, encoding, exchange)
        runnable = Runnable(run, claim.key, request.timing_key, request.least_seconds)
        # A job may run on the event loop only if it is alone. The device then answers at once, and
        # no other claim can be in the way.
        is_alone = service.admission.in_flight == 1 and service.lifecycle.is_warm
        if is_alone and service.executor.is_brief(request.timing_key):
            service.admission.assign(claim, total)
            if (done := service.executor.run_on_loop(runnable)) is not None:
                return done
        transfer.watch_for_disconnect()
        await claim.grow(Memory(total.host, claim.held.device))
        return await service.executor.run(runnable, prepare)

    async def _body_buffer(
        self, encoding: Encoding, exchange: Exchange, claim: Claim, declared: int, size: int
    ) -> memoryview:
        """Claims and returns a buffer of at least `size` bytes. `declared` is Content-Length."""
        limit, pool = encoding.request_limit(self._settings), self._service.pool
        if size > limit:
            raise TooLargeError(
                f"a {encoding.name} request may have {limit:,} bytes; this has more"
            )
        if size > declared:
            # The body is chunked, so its length is unknown. Doubling keeps the copying linear.
            size = max(size, min(limit, self._settings.max_host_bytes, 1 << size.bit_length()))
        if size > UNCLAIMED_BYTES:
            exchange.end_phase("receive")
            await claim.grow(Memory(size), is_body=True)
            exchange.end_phase("queue")
        if (buffer := pool.take_if_ready(size)) is None:
            buffer = await anyio.to_thread.run_sync(pool.take, size)
        return buffer.data
