"""The OpenAPI entries of the routes that list, free, name and move kept tensors."""

import inspect
from typing import Any

import msgspec

from gradserve.http.wire import RAW
from gradserve_core import errors
from gradserve_service.codec.encodings import JSON
from gradserve_service.openapi.schemas import Schema, named, record
from gradserve_service.openapi.spec import REPLY_HEADERS, TRANSFER_ERRORS, post, problems

# An empty tensor has no parts, so the examples need no request but their own.
_NAME = {"name": "examples/empty"}
_EMPTY = _NAME | {"dtype": "float32", "shape": [0], "checksums": []}
_BYTES = {RAW: {"schema": {"type": "string", "format": "binary"}}}
_PART = [
    {"name": "ref", "in": "path", "required": True, "schema": {"type": "string"}},
    {"name": "part", "in": "path", "required": True, "schema": {"type": "integer", "minimum": 0}},
]
_PARTS = "A part is 8 MiB of a tensor's bytes, little-endian and in C order. The last is shorter."
_KEPT: dict[str, Schema] = {
    "ref": {"type": "string"},
    "name": {"type": ["string", "null"]},
    "dtype": {"type": "string"},
    "shape": {"type": "array", "items": {"type": "integer"}},
    "bytes": {"type": "integer"},
}
_NAMED = _KEPT | {"owner": {"type": "string"}, "shared": {"type": "boolean"}}


def begin() -> dict[str, Any]:
    example = {"dtype": "float32", "shape": [2]}
    about = "Makes room for an unnamed tensor, which can be used once all its parts have come."
    described = post("begin_tensor", "tensors", named("TensorType"), example, named("Ref"))
    return described | {"description": about}


def list_tensors() -> dict[str, Any]:
    listed = {"type": "array", "items": record(_NAMED, *_KEPT)}
    about = "The named tensors that this key can read, and then its unnamed ones."
    return _bare("list_tensors", about, {JSON: {"schema": record({"tensors": listed}, "tensors")}})


def put_part() -> dict[str, Any]:
    described = _bare("put_part", f"Writes a part. {_PARTS}", {JSON: {"schema": record({})}})
    body = {"required": True, "content": _BYTES}
    described["responses"] |= problems(errors.MalformedBodyError, errors.StalledError)
    return described | {"openapi_extra": {"parameters": _PART, "requestBody": body}}


def get_part() -> dict[str, Any]:
    described = _bare("get_part", f"Reads a part. {_PARTS}", _BYTES)
    return described | {"openapi_extra": {"parameters": _PART}}


def free(request: type) -> dict[str, Any]:
    reply = record({"freed": {"type": "integer"}}, "freed")
    return _post("free_tensors", "tensors", request, {"refs": []}, reply, inspect.getdoc(request))


def put_name(request: type) -> dict[str, Any]:
    reply = record(_NAMED | {"missing": {"type": "array", "items": {"type": "integer"}}})
    return _post("put_name", "names", request, _EMPTY, reply, inspect.getdoc(request))


def get_name(request: type) -> dict[str, Any]:
    about = 'Describes a named tensor. `{"ref": ...}` then stands for its present contents.'
    return _post("get_name", "names", request, _NAME, record(_NAMED, *_NAMED), about)


def delete_name(request: type) -> dict[str, Any]:
    about = "Deletes a named tensor. A request that is using it still finishes."
    return _post("delete_name", "names", request, _NAME, record({}), about)


def _post(
    name: str, tag: str, request: type, example: object, reply: Schema, about: str | None
) -> dict[str, Any]:
    schema = msgspec.json.schema(request)["$defs"][request.__name__]
    # The route has this text already, and msgspec's releases indent it differently.
    schema.pop("description", None)
    described = post(name, tag, schema, example, reply)
    described["responses"] |= problems(errors.NotOwnerError)
    return described | {"description": about}


def _bare(name: str, about: str, content: Schema) -> dict[str, Any]:
    """Describes a route whose reply has only one encoding."""
    success = {"description": "Success.", "headers": REPLY_HEADERS, "content": content}
    responses = {200: success, **problems(*TRANSFER_ERRORS)}
    return {"name": name, "tags": ["tensors"], "description": about, "responses": responses}
