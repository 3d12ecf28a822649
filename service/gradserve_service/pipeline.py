"""A request that computes goes one way: read, decode and check, admit, execute, encode."""

from collections import defaultdict
from contextlib import suppress
from functools import partial
from typing import Any, cast

import anyio

from gradserve_compiler.planner import NotPlannedError
from gradserve_core.errors import (
    BusyError,
    DeadlineExceededError,
    DeviceLostError,
    InvalidArgumentError,
    TooLargeError,
)
from gradserve_service import deadlines
from gradserve_service.codec.encodings import (
    LIGHT_BYTES,
    Encoding,
    encoding_asked_for,
    encoding_for,
)
from gradserve_service.execution.admission import Claim, Memory
from gradserve_service.execution.executor import Work
from gradserve_service.http.exchange import Exchange
from gradserve_service.http.loop_turns import LoopTurns
from gradserve_service.http.transfers import Transfer
from gradserve_service.logs import log
from gradserve_service.orders import Check, Order, Received
from gradserve_service.service import Service
from gradserve_service.store.tensors import Lease

# The connection has buffered this much already, so it is read before it is claimed.
UNCLAIMED_BYTES = 64 * 1024
# Checking holds the GIL, so more threads for one key would only slow the other keys down.
CHECKERS_PER_KEY = 2


class Pipeline:
    def __init__(self, service: Service) -> None:
        self._service, self._settings = service, service.settings
        self._loop_turns = LoopTurns()
        self._checkers: defaultdict[int, anyio.CapacityLimiter] = defaultdict(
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
        body = await transfer.read(length, partial(self._buffer, encoding, exchange, claim, length))
        exchange.end("receive")
        async with service.receipts.of(exchange, body) as receipt:
            if receipt.reply is not None:
                lease.renew(receipt.refs)
                return encoding.encode(receipt.reply)
            order = await self._check(
                check, Received(body, encoding, lease, False), claim, transfer
            )
            total = self._memory_for(order, encoding, claim, len(body))
            try:
                done = await self._execute(order, encoding, exchange, transfer, claim, total)
            except DeadlineExceededError:
                raise deadlines.stopped(order, self._settings.deadline_seconds) from None
            if not order.kept:
                return cast(list[Any], done)
            described = service.store.add(claim.key, {name: done[name] for name in order.kept})
            receipt.refs = [each["ref"] for each in described.values()]
            receipt.reply = order.arrange(done | described)
            return encoding.encode(receipt.reply)

    async def _check(
        self, check: Check, received: Received, claim: Claim, transfer: Transfer
    ) -> Order:
        """Long bodies and new graphs are checked on a thread, so that they hold up no one else."""
        if not received.encoding.has_more_plain_bytes(received.body, LIGHT_BYTES):
            with suppress(NotPlannedError):
                return check(received)
        transfer.watch()
        checking = partial(check, received._replace(may_plan=True))
        return await anyio.to_thread.run_sync(checking, limiter=self._checkers[claim.key])

    def _memory_for(self, order: Order, encoding: Encoding, claim: Claim, body: int) -> Memory:
        """What the order must claim. It is refused here if no wait could help it."""
        host = max(1, claim.held.host, body) + order.decoded_bytes
        if order.kept:
            self._service.store.check_room(claim.key, [order.outputs[n] for n in order.kept])
        sent = [each for name, each in order.outputs.items() if name not in order.kept]
        host += encoding.reply_bytes(sent, self._settings)
        self._service.admission.check(total := Memory(host, order.device_bytes))
        deadlines.refuse_if_hopeless(order, self._settings.deadline_seconds)
        return total

    async def _execute(
        self,
        order: Order,
        encoding: Encoding,
        exchange: Exchange,
        transfer: Transfer,
        claim: Claim,
        total: Memory,
    ) -> Any:
        """Gives the outputs of an order that keeps some, and else the encoded reply."""
        service = self._service

        def run() -> Any:
            exchange.end("queue")
            outputs = {
                name: (service.device.resident if name in order.kept else service.pool.array)(*each)
                for name, each in order.outputs.items()
            }
            exchange.phases |= order.run(outputs)
            return outputs if order.kept else encoding.encode(order.arrange(outputs))

        async def prepare() -> None:
            # Claimed only now, so that jobs that wait for a worker keep none from other keys.
            await claim.grow(total)
            transfer.check_peer()

        work = Work(run, claim.key, order.kind, order.least_seconds)
        # Only an idle device answers at once, and then no other claim can be in the way.
        is_alone = service.admission.in_flight == 1 and service.lifecycle.is_warm
        if is_alone and service.executor.is_brief(work):
            service.admission.assign(claim, total)
            if (done := service.executor.run_here(work)) is not None:
                return done
        transfer.watch()
        await claim.grow(Memory(total.host, claim.held.device))
        return await service.executor.run(work, prepare)

    async def _buffer(
        self, encoding: Encoding, exchange: Exchange, claim: Claim, declared: int, size: int
    ) -> memoryview:
        limit, pool = encoding.request_limit(self._settings), self._service.pool
        if size > limit:
            raise TooLargeError(
                f"a {encoding.name} request may have {limit:,} bytes; this has more"
            )
        if size > declared:
            # A chunked body, whose length is not known. Doubling keeps the copying linear.
            size = max(size, min(limit, self._settings.max_host_bytes, 1 << size.bit_length()))
        if size > UNCLAIMED_BYTES:
            exchange.end("receive")
            await claim.grow(Memory(size), is_body=True)
            exchange.end("queue")
        if (buffer := pool.take_at_once(size)) is None:
            buffer = await anyio.to_thread.run_sync(pool.take, size)
        return buffer.data
