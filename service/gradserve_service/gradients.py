"""POST /grad/{op}. A request goes one way: read, decode, check, execute, encode."""

import asyncio
from collections.abc import Awaitable, Callable
from concurrent.futures import ThreadPoolExecutor

from fastapi import FastAPI, Request, Response
from starlette.requests import ClientDisconnect

from gradserve.wire import Inbox
from gradserve_core.errors import (
    BusyError,
    InvalidArgumentError,
    MalformedBodyError,
    TooLargeError,
    UnknownOpError,
    quote,
)
from gradserve_kernels.devices import Device
from gradserve_kernels.job import Op
from gradserve_kernels.ops import OPS
from gradserve_service import spec
from gradserve_service.decoding import RequestDecoder
from gradserve_service.encodings import Encoding, encoding_for
from gradserve_service.settings import Limits
from gradserve_service.tracing import Stopwatch


def add_gradient_routes(app: FastAPI, device: Device, limits: Limits) -> None:
    worker = ThreadPoolExecutor(1, "gradserve-device")
    for op in OPS:
        endpoint = _endpoint(op, device, limits, worker)
        app.add_api_route(f"/grad/{op.name}", endpoint, methods=["POST"], **spec.describe(op))

    @app.post("/grad/{op}", include_in_schema=False)
    async def unknown_op(op: str) -> None:
        known = ", ".join(each.name for each in OPS)
        raise UnknownOpError(f"there is no op {quote(op)}; the ops are {known}")


def _endpoint(
    op: Op, device: Device, limits: Limits, worker: ThreadPoolExecutor
) -> Callable[[Request], Awaitable[Response]]:
    decoder = RequestDecoder(op, limits.max_json_bytes)

    def answer(body: memoryview, encoding: Encoding, stopwatch: Stopwatch) -> Response:
        stopwatch.end("queue")
        job = op.check(**decoder.decode(body, encoding))
        encoding.check_reply(job, limits)
        gradients = {name: device.to_host(array) for name, array in device.run(job).items()}
        stopwatch.end("compute")
        return encoding.respond(gradients)

    async def endpoint(request: Request) -> Response:
        encoding = encoding_for(request.headers)
        if request.scope["query_string"]:
            raise InvalidArgumentError("arguments go in the body, not in the URL")
        stopwatch: Stopwatch = request.scope["stopwatch"]
        try:
            body = await _read(request, encoding.name, encoding.request_limit(limits))
            stopwatch.end("receive")
            return await asyncio.wrap_future(worker.submit(answer, body, encoding, stopwatch))
        except MemoryError as error:
            raise BusyError("the server has no memory free for this request") from error

    return endpoint


async def _read(request: Request, encoding: str, limit: int) -> memoryview:
    def check(size: int) -> int:
        if size > limit:
            raise TooLargeError(f"a {encoding} request may have {limit:,} bytes; this has more")
        return size

    body = Inbox(check(int(request.headers.get("content-length", 0))))
    try:
        async for chunk in request.stream():
            check(body.size + len(chunk))
            body.add(chunk)
    except ClientDisconnect as error:
        raise MalformedBodyError("the connection closed before the body ended") from error
    return body.view()
