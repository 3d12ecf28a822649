"""The OpenAPI entries that FastAPI cannot derive, because the tensor routes read raw bodies.

Each route's function gives the arguments of `add_api_route` that document it.
"""

import inspect
from collections.abc import Callable
from typing import Any

from fastapi import FastAPI

from gradserve.http.wire import MSGPACK, PROBLEM
from gradserve_compiler.planner import Planner
from gradserve_core import errors
from gradserve_kernels.runtime.job import Op
from gradserve_service.codec.encodings import JSON
from gradserve_service.codec.parameters import parameters_of
from gradserve_service.http.access import is_open
from gradserve_service.http.exchange import LONGEST_ID
from gradserve_service.openapi import examples, schemas
from gradserve_service.openapi.schemas import GIVEN_TENSOR, RESULT, Schema, map_of, named, record
from gradserve_service.store import receipts

DESCRIPTION = """Exact gradients from GPU kernels.

Each `POST /grad/{op}` takes one map of arguments and returns one map of gradients, in msgpack or
JSON. `POST /grad` gives a whole graph's gradients, `POST /run` adds Jacobians, Hessians and vmap,
`/programs` compiles one for many calls, `/tensors` keeps tensors on the server, and `/names` keeps
them on its disk. Open one below and press Execute to run its example.

Send one random `X-Session-ID` with all requests that make or use refs or programs: a cluster routes
by it.
"""
UNAVAILABLE = (errors.BusyError, errors.DrainingError, errors.DeviceLostError)
_REF_ERRORS = (errors.UnauthorizedError, errors.UnknownRefError, errors.DamagedTensorError)
_JOB_ERRORS = (errors.TooLargeError, errors.InvalidArgumentError, errors.DeadlineExceededError)
TRANSFER_ERRORS = (*_REF_ERRORS, *_JOB_ERRORS, *UNAVAILABLE, errors.StoreFullError)
_BODY_ERRORS = (
    errors.MalformedBodyError,
    errors.StalledError,
    errors.UnsupportedMediaTypeError,
)
REPLY_HEADERS = {
    "X-Request-ID": {"description": "The caller's, or a new one.", "schema": {"type": "string"}},
    "Server-Timing": {"description": "Milliseconds by phase.", "schema": {"type": "string"}},
    "X-Call-ID": {"description": "The caller's, if one was sent.", "schema": {"type": "string"}},
    "X-Gradserve-Protocol": {
        "description": "Higher on a server that can do more.",
        "schema": {"type": "integer"},
    },
}
_IDEMPOTENCY_KEY = {
    "name": receipts.HEADER,
    "in": "header",
    "description": "Any unique text. A repeat of the request then stores or frees nothing more.",
    "schema": {"type": "string", "maxLength": LONGEST_ID},
}
_KEEP = {
    "anyOf": [{"type": "boolean"}, schemas.NAMES],
    "default": False,
    "description": "All outputs, or those with these keys.",
}
_OUTPUTS = record({"outputs": map_of(RESULT)}, "outputs")


def gradient(op: Op) -> dict[str, Any]:
    request = schemas.arguments(parameters_of(op.check))
    reply = record(dict.fromkeys(op.outputs, RESULT), *op.outputs[: len(op.outputs) == 1])
    about = {"summary": f"{op.name}'s gradient", "description": inspect.getdoc(op.check)}
    return post(f"{op.name}_grad", "gradients", request, op.example, reply) | about


def graph() -> dict[str, Any]:
    request = _program_request(Planner().graph)
    reply = record({"out": RESULT, "grads": map_of(RESULT)}, "grads")
    about = {
        "summary": "A graph's value and gradients",
        "description": inspect.getdoc(Planner.graph),
    }
    return post("graph", "graphs", request, examples.GRAPH, reply) | about


def run() -> dict[str, Any]:
    request = _program_request(Planner().run)
    request["properties"]["keep"] = _KEEP
    about = {"summary": "Any values of a graph", "description": inspect.getdoc(Planner.run)}
    described: dict[str, Any] = post("run", "graphs", request, None, _OUTPUTS) | about
    content = described["openapi_extra"]["requestBody"]["content"]
    content[JSON] = {"schema": request, "examples": examples.RUNS}
    return described


def prepare(signature: Callable[..., object]) -> dict[str, Any]:
    own = {"inputs": map_of(named("TensorType")), "steps": schemas.STEP_LIST}
    request = schemas.arguments(parameters_of(signature, keep=False), **own)
    request["properties"]["constants"] = map_of(schemas.any_of("Tensor", "Numbers"))
    fields = {
        "program": {"type": "string"},
        "kernels": schemas.NAMES,
        "cuts": schemas.NAMES,
        "expires_in": {"type": "number"},
    }
    about = {"summary": "Prepare a program", "description": inspect.getdoc(signature)}
    reply = record(fields, *fields)
    return post("prepare_program", "programs", request, examples.PROGRAM, reply) | about


def call(signature: Callable[..., object]) -> dict[str, Any]:
    request = schemas.arguments(parameters_of(signature), inputs=map_of(GIVEN_TENSOR))
    request["properties"]["keep"] = _KEEP
    request["properties"]["donate"] = schemas.NAMES | {"default": []}
    described = post("call_program", "programs", request, examples.CALL, _OUTPUTS)
    described["responses"] |= problems(errors.UnknownRefError, errors.UnknownProgramError)
    program = {"name": "program", "in": "path", "required": True, "schema": {"type": "string"}}
    described["openapi_extra"]["parameters"].append(
        program | {"description": "Paste it from the reply of `POST /programs`."}
    )
    return described | {"summary": "Call a program", "description": inspect.getdoc(signature)}


def _program_request(check: Callable[..., object]) -> Schema:
    own = {"inputs": map_of(GIVEN_TENSOR), "steps": schemas.STEP_LIST}
    return schemas.arguments(parameters_of(check), **own)


def put() -> dict[str, Any]:
    example = {"dtype": "float32", "shape": [2], "data": [3, 5]}
    about = {"description": 'Keeps a tensor. `{"ref": ...}` then stands wherever a tensor does.'}
    return post("put_tensor", "tensors", GIVEN_TENSOR, example, named("Ref")) | about


def get() -> dict[str, Any]:
    responses = {200: _success(named("Tensor")), **problems(*TRANSFER_ERRORS)}
    return {"tags": ["tensors"], "responses": responses}


def delete() -> dict[str, Any]:
    return {
        "tags": ["tensors"],
        "status_code": 204,
        "responses": problems(*_REF_ERRORS, errors.InvalidArgumentError),
        "openapi_extra": {"parameters": [_IDEMPOTENCY_KEY]},
    }


def problems(*kinds: type[errors.GradserveError]) -> dict[int | str, Schema]:
    """Returns the OpenAPI responses for these errors, one for each status."""
    return {
        status: {
            "description": " ".join(
                f"`{k.code}`: {k.__doc__}" for k in kinds if k.status == status
            ),
            "content": {PROBLEM: {"schema": named("Problem")}},
        }
        for status in sorted({kind.status or 500 for kind in kinds})
    }


def add_shared_parts(app: FastAPI) -> None:
    """Adds the shared schemas and the security scheme to the app's OpenAPI document.

    Call it after all routes are added, because FastAPI caches the document that it makes here.
    """
    document = app.openapi()
    key = {"type": "http", "scheme": "bearer", "description": "Needed if the server has keys."}
    document["components"]["securitySchemes"] = {"key": key}
    document["components"]["schemas"] |= schemas.shared()
    for path, operations in document["paths"].items():
        for operation in () if is_open(path) else operations.values():
            operation["security"] = [{"key": []}, {}]
    # Paths that take an id go last, so that the docs page first shows the routes that return one.
    document["paths"] = dict(sorted(document["paths"].items(), key=lambda each: "{" in each[0]))


def post(name: str, tag: str, request: Schema, example: object, reply: Schema) -> dict[str, Any]:
    content = {JSON: {"schema": request, "example": example}, MSGPACK: {"schema": request}}
    return {
        "name": name,
        "tags": [tag],
        "responses": {200: _success(reply), **problems(*TRANSFER_ERRORS, *_BODY_ERRORS)},
        "openapi_extra": {
            "parameters": [_IDEMPOTENCY_KEY],
            "requestBody": {"required": True, "content": content},
        },
    }


def _success(reply: Schema) -> Schema:
    content = {JSON: {"schema": reply}, MSGPACK: {"schema": reply}}
    return {
        "description": "In the request's encoding.",
        "headers": REPLY_HEADERS,
        "content": content,
    }
