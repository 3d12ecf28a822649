"""The OpenAPI entries that FastAPI cannot derive, because the gradient routes read raw bodies."""

import inspect
from typing import Any

import msgspec
from fastapi import FastAPI

from gradserve.wire import MSGPACK, PROBLEM
from gradserve_core.dtypes import MAX_RANK, SPELLINGS
from gradserve_core.errors import (
    BusyError,
    DeviceLostError,
    DrainingError,
    GradserveError,
    InvalidArgumentError,
    MalformedBodyError,
    StalledError,
    TooLargeError,
    UnauthorizedError,
    UnsupportedMediaTypeError,
)
from gradserve_core.operands import NON_FINITE
from gradserve_kernels.job import Op
from gradserve_service.access import is_open
from gradserve_service.encodings import JSON
from gradserve_service.parameters import Parameter, parameters_of
from gradserve_service.problems import Problem

Schema = dict[str, Any]

DESCRIPTION = """Exact gradients from GPU kernels.

Each `POST /grad/{op}` takes one map of arguments and returns one map of gradients, in msgpack or
JSON. Open one below and press Execute to run its example.
"""
ERRORS = (
    MalformedBodyError,
    UnauthorizedError,
    StalledError,
    TooLargeError,
    UnsupportedMediaTypeError,
    InvalidArgumentError,
    BusyError,
    DrainingError,
    DeviceLostError,
)
REPLY_HEADERS = {
    "X-Request-ID": {"description": "The caller's, or a new one.", "schema": {"type": "string"}},
    "Server-Timing": {"description": "Milliseconds by phase.", "schema": {"type": "string"}},
}


def describe(op: Op) -> dict[str, Any]:
    """The arguments of `add_api_route` that document an op."""
    parameters = parameters_of(op)
    request = {
        "type": "object",
        "properties": {name: _argument(each) for name, each in parameters.items()},
        "required": [name for name, each in parameters.items() if each.required],
        "additionalProperties": False,
    }
    reply = {"type": "object", "properties": dict.fromkeys(op.outputs, _ref("Tensor"))}
    if len(op.outputs) == 1:
        reply["required"] = list(op.outputs)
    content = {JSON: {"schema": request, "example": op.example}, MSGPACK: {"schema": request}}
    gradients = {
        "description": "The gradients, in the request's encoding.",
        "headers": REPLY_HEADERS,
        "content": {JSON: {"schema": reply}, MSGPACK: {"schema": reply}},
    }
    return {
        "name": f"{op.name}_grad",
        "summary": f"{op.name}'s gradient",
        "description": inspect.getdoc(op.check),
        "tags": ["gradients"],
        "responses": {200: gradients, **problems(*ERRORS)},
        "openapi_extra": {"requestBody": {"required": True, "content": content}},
    }


def problems(*errors: type[GradserveError]) -> dict[int | str, Schema]:
    """The responses that stand for these errors."""
    return {
        status or 500: {
            "description": " ".join(
                f"`{e.code}`: {e.__doc__}" for e in errors if e.status == status
            ),
            "content": {PROBLEM: {"schema": _ref("Problem")}},
        }
        for status in dict.fromkeys(error.status for error in errors)
    }


def add_shared_parts(app: FastAPI) -> None:
    """Call it once all routes stand: FastAPI keeps the document that it makes here."""
    numbers = [{"type": "number"}, {"enum": list(NON_FINITE)}]
    raw_bytes = {"type": "string", "format": "binary", "description": "msgpack's bin."}
    document = app.openapi()
    key = {"type": "http", "scheme": "bearer", "description": "Needed if the server has keys."}
    document["components"]["securitySchemes"] = {"key": key}
    for path, operations in document["paths"].items():
        for operation in () if is_open(path) else operations.values():
            operation["security"] = [{"key": []}, {}]
    document["components"]["schemas"] |= {
        "Problem": msgspec.json.schema(Problem)["$defs"]["Problem"],
        "Numbers": {
            "description": "A number, or a flat or nested list of them.",
            "anyOf": [*numbers, {"type": "array", "items": _ref("Numbers")}],
        },
        "Tensor": {
            "type": "object",
            "description": "Little-endian and in C order. Bytes need `shape`; `pad` is ignored.",
            "properties": {
                "dtype": {"enum": list(SPELLINGS)},
                "shape": {
                    "type": "array",
                    "items": {"type": "integer", "minimum": 0},
                    "maxItems": MAX_RANK,
                },
                "data": {"anyOf": [_ref("Numbers"), raw_bytes]},
                "pad": {},
            },
            "required": ["dtype", "data"],
            "additionalProperties": False,
        },
    }


def _argument(parameter: Parameter) -> Schema:
    if parameter.is_tensor:
        absent = [] if parameter.required else [{"type": "null"}]
        return {"anyOf": [_ref("Tensor"), _ref("Numbers"), *absent]}
    schema = msgspec.json.schema(parameter.annotation)
    return schema if parameter.required else schema | {"default": parameter.default}


def _ref(name: str) -> Schema:
    return {"$ref": f"#/components/schemas/{name}"}
