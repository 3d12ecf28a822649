"""A request that computes goes one way: read, decode and check, admit, execute, encode."""

from collections.abc import Callable
from functools import partial
from typing import Any, TypeAlias

import anyio

from gradserve_core.errors import BusyError, DeviceLostError, InvalidArgumentError, TooLargeError
from gradserve_kernels.job import Job
from gradserve_service.admission import Claim, Memory
from gradserve_service.encodings import LIGHT_BYTES, Encoding, encoding_for
from gradserve_service.exchange import Exchange
from gradserve_service.logs import log
from gradserve_service.service import Service
from gradserve_service.transfers import Transfer

Check: TypeAlias = Callable[[memoryview, Encoding], Job]

# Work on no more than this takes less time than handing it to a thread and back.
TINY_BYTES = 32 * 1024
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
        encoding = encoding_for(exchange.headers)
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
        if is_light := not encoding.has_more_plain_bytes(body, LIGHT_BYTES):
            job = check(body, encoding)
        else:
            transfer.watch()
            job = await anyio.to_thread.run_sync(check, body, encoding, limiter=self._decoders)
        # Tensors that came as numbers are no views of the body.
        decoded = 0 if is_light else sum(array.nbytes for array in job.inputs.values())
        host = max(claim.held.host, len(body)) + decoded + encoding.reply_bytes(job, self._settings)
        needed = Memory(host, job.device_bytes)

        def work() -> list[Any]:
            exchange.end("queue")
            outputs = {name: service.pool.array(n, job.dtype) for name, n in job.outputs.items()}
            exchange.phases |= service.device.run_from_host(job, outputs)
            return encoding.encode(outputs)

        # Only an idle device answers at once.
        is_alone = service.admission.in_flight == 1 and service.lifecycle.is_warm
        if not (is_tiny := is_alone and max(needed) <= TINY_BYTES):
            transfer.watch()
        await claim.grow(needed)
        if is_tiny and (parts := service.executor.run_here(work)):
            return parts
        transfer.watch()
        transfer.check_peer()
        return await service.executor.run(work)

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
