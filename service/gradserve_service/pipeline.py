"""A request that computes goes one way: read, decode and check, admit, execute, encode."""

from collections.abc import Callable
from functools import partial
from typing import Any, TypeAlias, cast

import anyio

from gradserve_core.errors import BusyError, DeviceLostError, InvalidArgumentError, TooLargeError
from gradserve_service.admission import Claim, Memory
from gradserve_service.encodings import LIGHT_BYTES, Encoding, encoding_asked_for, encoding_for
from gradserve_service.exchange import Exchange
from gradserve_service.logs import log
from gradserve_service.orders import Order
from gradserve_service.service import Service
from gradserve_service.transfers import Transfer

Check: TypeAlias = Callable[[memoryview, Encoding, int], Order]

# The connection has buffered this much already, so it is read before it is claimed.
UNCLAIMED_BYTES = 64 * 1024


class Pipeline:
    def __init__(self, service: Service) -> None:
        self._service, self._settings = service, service.settings
        # A thread each, so that a short list never waits behind a long one.
        self._decoders = anyio.CapacityLimiter(self._settings.max_in_flight)

    async def answer(self, route: str, check: Check, exchange: Exchange) -> None:
        service, exchange.route = self._service, route
        service.lifecycle.check_open()
        has_body = exchange.scope["method"] == "POST"
        encoding = (encoding_for if has_body else encoding_asked_for)(exchange.headers)
        if exchange.scope["query_string"]:
            raise InvalidArgumentError("arguments go in the body, not in the URL")
        try:
            with (
                service.admission.enter() as claim,
                Transfer(exchange, self._settings.stall_seconds) as transfer,
            ):
                parts = await self._compute(check, encoding, exchange, transfer, claim)
                claim.shrink(Memory(min(claim.held.host, sum(map(len, parts)))))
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

    async def _compute(
        self, check: Check, encoding: Encoding, exchange: Exchange, transfer: Transfer, claim: Claim
    ) -> list[Any]:
        service, length = self._service, int(exchange.headers.get("content-length", 0))
        body = await transfer.read(length, partial(self._buffer, encoding, exchange, claim, length))
        exchange.end("receive")
        if encoding.has_more_plain_bytes(body, LIGHT_BYTES):
            transfer.watch()
            checking = partial(check, body, encoding, exchange.key)
            order = await anyio.to_thread.run_sync(checking, limiter=self._decoders)
        else:
            order = check(body, encoding, exchange.key)
        host = max(1, claim.held.host, len(body)) + order.decoded_bytes
        if order.keep:
            service.store.check_room(exchange.key, order.outputs.values())
        else:
            host += encoding.reply_bytes(order.outputs.values(), self._settings)

        def work() -> Any:
            exchange.end("queue")
            empty = service.device.resident if order.keep else service.pool.array
            outputs = {name: empty(*outline) for name, outline in order.outputs.items()}
            exchange.phases |= order.run(outputs)
            return outputs if order.keep else encoding.encode(order.arrange(outputs))

        # Only an idle device answers at once.
        is_alone = service.admission.in_flight == 1 and service.lifecycle.is_warm
        if not (is_brief := is_alone and service.executor.is_brief(order.kind)):
            transfer.watch()
        await claim.grow(Memory(host, order.device_bytes))
        if not (done := is_brief and service.executor.run_here(work, order.kind)):
            transfer.watch()
            transfer.check_peer()
            done = await service.executor.run(work, order.kind)
        if order.keep:
            return encoding.encode(order.arrange(service.store.add(exchange.key, done)))
        return cast(list[Any], done)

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
            await claim.grow(Memory(size))
            exchange.end("queue")
        if (buffer := pool.take_at_once(size)) is None:
            buffer = await anyio.to_thread.run_sync(pool.take, size)
        return buffer.data
