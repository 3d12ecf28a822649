"""POST /grad/{op}. A request goes one way: read, decode, check, execute, encode."""

from collections.abc import Awaitable, Callable
from functools import partial

from fastapi import FastAPI, Request, Response

from gradserve_core.errors import BusyError, InvalidArgumentError, UnknownOpError, quote
from gradserve_kernels.devices import Device
from gradserve_kernels.job import Job, Op
from gradserve_kernels.ops import OPS
from gradserve_service import spec
from gradserve_service.bodies import read_body
from gradserve_service.buffers import BufferPool
from gradserve_service.decoding import RequestDecoder
from gradserve_service.encodings import Encoding, encoding_for
from gradserve_service.executor import Executor
from gradserve_service.settings import Limits
from gradserve_service.tracing import Stopwatch


def add_gradient_routes(app: FastAPI, device: Device, limits: Limits) -> None:
    pool = BufferPool(device.host_memory, limits.max_pool_bytes)
    executor = Executor(device, pool)

    def endpoint_for(op: Op) -> Callable[[Request], Awaitable[Response]]:
        decoder = RequestDecoder(op, limits.max_json_bytes)

        def check(body: memoryview, encoding: Encoding) -> Job:
            job = op.check(**decoder.decode(body, encoding))
            encoding.check_reply(job, limits)
            return job

        async def endpoint(request: Request) -> Response:
            encoding = encoding_for(request.headers)
            if request.scope["query_string"]:
                raise InvalidArgumentError("arguments go in the body, not in the URL")
            stopwatch: Stopwatch = request.scope["stopwatch"]
            try:
                body = await read_body(request, pool, encoding.name, encoding.request_limit(limits))
                stopwatch.end("receive")
                checked = partial(check, body, encoding)
                return await executor.answer(len(body), checked, encoding.respond, stopwatch)
            except MemoryError as error:
                raise BusyError("the server has no memory free for this request") from error

        return endpoint

    for op in OPS:
        path, endpoint = f"/grad/{op.name}", endpoint_for(op)
        # The first route answers, without FastAPI's work on parameters; the second is the spec's.
        app.add_route(path, endpoint, ["POST"])
        app.add_api_route(path, endpoint, methods=["POST"], **spec.describe(op))

    @app.post("/grad/{op}", include_in_schema=False)
    async def unknown_op(op: str) -> None:
        known = ", ".join(each.name for each in OPS)
        raise UnknownOpError(f"there is no op {quote(op)}; the ops are {known}")
