"""Streams a request into one buffer, and a reply out of its tensors."""

import asyncio

from fastapi import Request, Response
from starlette.requests import ClientDisconnect
from starlette.types import Receive, Scope, Send

from gradserve import wire
from gradserve_core.errors import MalformedBodyError, TooLargeError
from gradserve_service.buffers import BufferPool
from gradserve_service.connections import Connection


async def read_body(request: Request, pool: BufferPool, encoding: str, limit: int) -> memoryview:
    async def buffer_for(size: int, slack: int = 0) -> memoryview:
        if size > limit:
            raise TooLargeError(f"a {encoding} request may have {limit:,} bytes; this has more")
        size = min(limit, size + slack)
        buffer = pool.take_at_once(size)
        return (await asyncio.to_thread(pool.take, size) if buffer is None else buffer).data

    length = int(request.headers.get("content-length", 0))
    buffer, filled, connection = await buffer_for(length), 0, Connection.of(request.scope)
    try:
        async for chunk in request.stream():
            end = filled + len(chunk)
            # Only a chunked body, whose length is not known beforehand, outgrows its buffer.
            if end > len(buffer):
                larger = await buffer_for(end, slack=(1 << end.bit_length()) - end)
                larger[:filled], buffer = buffer[:filled], larger
            buffer[filled:end], filled = chunk, end
            if connection and filled < length:
                connection.divert(buffer[filled:])
                filled = length
    except ClientDisconnect as error:
        raise MalformedBodyError("the connection closed before the body ended") from error
    return buffer[:filled]


class TensorResponse(Response):
    """StreamingResponse would start two tasks for this, which a small call would feel."""

    def __init__(self, body: wire.Body) -> None:
        super().__init__(headers={"Content-Length": str(body.size)}, media_type=wire.MSGPACK)
        self._slices, self._left = body.slices(), body.size

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        await send({"type": "http.response.start", "status": 200, "headers": self.raw_headers})
        for piece in self._slices:
            self._left -= len(piece)
            await send({"type": "http.response.body", "body": piece, "more_body": self._left > 0})
