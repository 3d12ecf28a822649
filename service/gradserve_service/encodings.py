"""How msgpack and JSON differ, in requests and in replies."""

import codecs
from collections.abc import Mapping
from typing import Any, Protocol

import msgspec
import numpy as np
from fastapi import Response
from numpy.typing import NDArray

from gradserve import wire
from gradserve_core.dtypes import NAMES
from gradserve_core.errors import (
    InvalidArgumentError,
    TooLargeError,
    UnsupportedMediaTypeError,
    quote,
)
from gradserve_core.operands import NON_FINITE
from gradserve_kernels.job import Job
from gradserve_service.bodies import TensorResponse
from gradserve_service.settings import Limits

JSON = "application/json"


class Encoding(Protocol):
    name: str

    def decode(self, data: memoryview | msgspec.Raw, kind: Any) -> Any: ...
    def is_map(self, value: msgspec.Raw) -> bool: ...
    def is_bytes(self, value: msgspec.Raw) -> bool: ...
    def request_limit(self, limits: Limits) -> int: ...
    def check_reply(self, job: Job, limits: Limits) -> None: ...
    def respond(self, tensors: Mapping[str, NDArray[Any]]) -> Response: ...


class Msgpack:
    name = "msgpack"

    def decode(self, data: memoryview | msgspec.Raw, kind: Any) -> Any:
        return msgspec.msgpack.decode(data, type=kind)

    def is_map(self, value: msgspec.Raw) -> bool:
        marker = memoryview(value)[0]
        return marker >> 4 == 8 or marker in b"\xde\xdf"

    def is_bytes(self, value: msgspec.Raw) -> bool:
        return memoryview(value)[0] in b"\xc4\xc5\xc6"

    def request_limit(self, limits: Limits) -> int:
        return limits.max_request_bytes

    def check_reply(self, job: Job, limits: Limits) -> None:
        size = job.output_size * job.dtype.itemsize
        if size > (limit := min(limits.max_reply_bytes, wire.MOST_TENSOR_BYTES)):
            raise TooLargeError(f"the reply would have {size:,} bytes; the limit is {limit:,}")

    def respond(self, tensors: Mapping[str, NDArray[Any]]) -> Response:
        return TensorResponse(wire.Body(tensors))


class Json:
    name = "UTF-8 JSON"

    def decode(self, data: memoryview | msgspec.Raw, kind: Any) -> Any:
        # Windows editors and PowerShell start their files with a byte order mark.
        return msgspec.json.decode(bytes(data).removeprefix(codecs.BOM_UTF8), type=kind)

    def is_map(self, value: msgspec.Raw) -> bool:
        return memoryview(value)[0] == ord("{")

    def is_bytes(self, value: msgspec.Raw) -> bool:
        return False

    def request_limit(self, limits: Limits) -> int:
        return min(limits.max_request_bytes, limits.max_json_bytes)

    def check_reply(self, job: Job, limits: Limits) -> None:
        if job.dtype.kind == "c":
            detail = "JSON carries no complex tensors; use msgpack"
            raise InvalidArgumentError(detail, next(iter(job.inputs)))
        # The text's length is not known beforehand, so a number counts as 8 bytes.
        if job.output_size > (most := min(limits.max_reply_bytes, limits.max_json_bytes) // 8):
            detail = f"the reply would have {job.output_size:,} numbers; JSON takes {most:,}"
            raise TooLargeError(f"{detail}, so use msgpack")

    def respond(self, tensors: Mapping[str, NDArray[Any]]) -> Response:
        reply = {
            name: {"dtype": NAMES[array.dtype], "shape": array.shape, "data": _json_numbers(array)}
            for name, array in tensors.items()
        }
        return Response(msgspec.json.encode(reply), media_type=JSON)


def _json_numbers(array: NDArray[Any]) -> object:
    if array.dtype.kind == "i":
        return array.reshape(-1).tolist()
    values = array.reshape(-1).astype(np.float64)
    numbers = values.astype(object)
    for spelling, value in NON_FINITE.items():
        numbers[np.isnan(values) if np.isnan(value) else values == value] = spelling
    return numbers.tolist()


_ENCODINGS: dict[str, Encoding] = {
    wire.MSGPACK: Msgpack(),
    "application/x-msgpack": Msgpack(),
    "application/vnd.msgpack": Msgpack(),
    JSON: Json(),
}


def encoding_for(headers: Mapping[str, str]) -> Encoding:
    if (compression := headers.get("content-encoding", "identity")) != "identity":
        raise UnsupportedMediaTypeError(f"Content-Encoding is {quote(compression)}; send it plain")
    content_type = headers.get("content-type")
    if encoding := _ENCODINGS.get((content_type or "").partition(";")[0].strip().lower()):
        return encoding
    found = "missing" if content_type is None else quote(content_type)
    raise UnsupportedMediaTypeError(f"Content-Type is {found}; use {wire.MSGPACK} or {JSON}")
