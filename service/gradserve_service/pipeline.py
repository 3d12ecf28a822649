"""Takes each tensor request through its stages: read, decode and check, admit, execute, encode."""

from collections import defaultdict
from contextlib import suppress
from functools import partial
from typing import Any

import anyio

from gradserve.http.wire import MOST_REPEATED_BYTES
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
from gradserve_service import deadlines
from gradserve_service.checking import Check, CheckedRequest, Received
from gradserve_service.codec.encodings import (
    LIGHT_BYTES,
    Encoding,
    encoding_asked_for,
    encoding_for,
)
from gradserve_service.execution.admission import Claim, Memory
from gradserve_service.execution.executor import Runnable
from gradserve_service.execution.planning import PlanningProcesses
from gradserve_service.http.exchange import Exchange
from gradserve_service.http.loop_turns import LoopTurns
from gradserve_service.http.transfers import Transfer
from gradserve_service.logs import log
from gradserve_service.service import Service
from gradserve_service.store.receipts import HEADER, Receipt
from gradserve_service.store.tensors import Lease

# A body this small needs no claim before it is read, since the connection buffers that much.
UNCLAIMED_BYTES = 64 * 1024
# Checking holds the GIL, so more threads for one key would only slow the other keys down.
CHECKERS_PER_KEY = 2
# Freeing more than this takes longer than handing it to a thread.
FREED_ON_THE_LOOP = 16 * 2**20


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
            if request.donated and receipt.request:
                _check_repeatable(request)
            total = self._memory_for(request, encoding, claim, len(body))
            try:
                done = await self._execute(request, encoding, exchange, transfer, claim, total)
            except DeadlineExceededError:
                raise deadlines.stopped_error(request, self._settings.deadline_seconds) from None
            if request.hold:
                return encoding.encode(await request.hold(done))
            parts: list[Any] = done
            if request.kept:
                parts = encoding.encode(self._store(request, done, claim.key, receipt))
            if request.donated:
                lease.donated = service.store.take(request.donated)
                receipt.encoded = b"".join(parts) if receipt.request else b""
            return parts

    def _store(
        self, request: CheckedRequest, outputs: dict[str, Any], key: int, receipt: Receipt
    ) -> object:
        """Stores the kept outputs, unless an earlier try did, and returns the reply."""
        kept = {name: outputs[name] for name in request.kept}
        receipt.stored = receipt.stored or self._service.store.add(key, kept)
        reply = request.arrange(outputs | receipt.stored)
        receipt.reply = reply if len(kept) == len(outputs) else None
        return reply

    async def _free(self, arrays: list[Any]) -> None:
        """Lets go of donated arrays. On a GPU that may wait for other requests' kernels."""
        if self._service.admission.in_flight == 1 and total_bytes(arrays) <= FREED_ON_THE_LOOP:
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
        if not received.encoding.has_more_plain_bytes(received.body, LIGHT_BYTES):
            with suppress(NotPlannedError):
                return check(received)
        transfer.watch_for_disconnect()

        async def on_thread(**changes: Any) -> CheckedRequest:
            given, limiter = received._replace(**changes), self._check_limiters[claim.key]
            return await anyio.to_thread.run_sync(check, given, limiter=limiter)

        with suppress(NeedsProcessError):
            return await on_thread(may_plan=True)
        async with self._planning.turn_of(claim.key):
            # The request that had the turn before may have made this very plan.
            try:
                return await on_thread(may_plan=True)
            except NeedsProcessError as needed:
                planned = await self._planning.plan(needed, claim)
            return await on_thread(may_plan=True, planned=planned)

    def _memory_for(
        self, request: CheckedRequest, encoding: Encoding, claim: Claim, body: int
    ) -> Memory:
        """Returns the memory that the request must claim, or raises if waiting could not help."""
        host = max(1, claim.held.host, body) + request.decoded_bytes
        sent = [each for name, each in request.outputs.items() if name not in request.kept]
        host += encoding.reply_bytes(sent, self._settings)
        self._service.admission.check(total := Memory(host, request.device_bytes))
        deadlines.refuse_if_hopeless(request, self._settings.deadline_seconds)
        return total

    async def _execute(
        self,
        request: CheckedRequest,
        encoding: Encoding,
        exchange: Exchange,
        transfer: Transfer,
        claim: Claim,
        total: Memory,
    ) -> Any:
        """Returns the outputs if the request keeps any, and otherwise the encoded reply."""
        service = self._service

        def run() -> Any:
            exchange.end_phase("queue")
            outputs = {}
            for name, (shape, dtype) in request.outputs.items():
                empty = service.device.resident if name in request.kept else service.pool.array
                outputs[name] = empty(shape, dtype)
            exchange.phases |= request.run(outputs)
            is_held = request.kept or request.hold
            return outputs if is_held else encoding.encode(request.arrange(outputs))

        async def prepare() -> None:
            # Device memory is claimed only now, so that queued jobs keep none from other keys.
            await claim.grow(total)
            transfer.check_peer()

        runnable = Runnable(run, claim.key, request.timing_key, request.least_seconds)
        # A job may run on the event loop only if it is alone. The device then answers at once, and
        # no other claim can be in the way.
        is_alone = service.admission.in_flight == 1 and service.lifecycle.is_warm
        if is_alone and service.executor.is_brief(runnable):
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


def _check_repeatable(request: CheckedRequest) -> None:
    """A repeat cannot compute from inputs that were freed, so the first reply is kept for it."""
    size = total_bytes(each for name, each in request.outputs.items() if name not in request.kept)
    if size > MOST_REPEATED_BYTES:
        raise TooLargeError(
            f"a call with donate and an {HEADER} may send back {MOST_REPEATED_BYTES:,} bytes of "
            f"tensors, not {size:,}; keep the large outputs, or free the refs afterwards",
            "donate",
        )
