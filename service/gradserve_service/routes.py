"""The routes that compute. They are FastAPI's, but read and write their own bodies."""

from collections.abc import Awaitable, Callable
from functools import partial

from fastapi import FastAPI, Response
from starlette.types import Receive, Scope, Send

from gradserve_core.errors import UnknownOpError, quote
from gradserve_kernels.job import Job, Op
from gradserve_kernels.ops import OPS
from gradserve_service import spec
from gradserve_service.decoding import RequestDecoder
from gradserve_service.encodings import Encoding
from gradserve_service.gate import Handler
from gradserve_service.pipeline import Check, Pipeline
from gradserve_service.service import Service


def add_computing_routes(app: FastAPI, service: Service) -> dict[str, Handler]:
    """Returns the handlers of POSTs, by path."""
    pipeline, handlers = Pipeline(service), dict[str, Handler]()
    for op in OPS:
        path, described = f"/grad/{op.name}", spec.describe(op)
        handlers[path] = partial(pipeline.answer, described["name"], _check(op, service))
        app.add_api_route(path, _endpoint(handlers[path]), methods=["POST"], **described)

    @app.post("/grad/{op}", include_in_schema=False)
    async def unknown_op(op: str) -> None:
        known = ", ".join(each.name for each in OPS)
        raise UnknownOpError(f"there is no op {quote(op)}; the ops are {known}")

    return handlers


def _check(op: Op, service: Service) -> Check:
    decoder = RequestDecoder(op, service.settings.max_json_bytes)

    def check(body: memoryview, encoding: Encoding) -> Job:
        return op.check(**decoder.decode(body, encoding))

    return check


class _Handled(Response):
    def __init__(self, handler: Handler) -> None:
        super().__init__()
        self._handler = handler

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        await self._handler(scope["exchange"])


def _endpoint(handler: Handler) -> Callable[[], Awaitable[Response]]:
    async def endpoint() -> Response:
        return _Handled(handler)

    return endpoint
