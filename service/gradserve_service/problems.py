"""Errors as RFC 9457 problem documents."""

from collections.abc import Mapping
from http import HTTPStatus

import msgspec
from fastapi import FastAPI, Request, Response
from starlette.exceptions import HTTPException

from gradserve.wire import PROBLEM
from gradserve_core.errors import GradserveError, quote

RETRY_AFTER_SECONDS = 1


class Problem(msgspec.Struct, omit_defaults=True):
    """An error. `code` is stable, `detail` is for people, `field` is the argument at fault."""

    title: str
    status: int
    code: str
    detail: str
    field: str | msgspec.UnsetType = msgspec.UNSET


def problem_response(error: GradserveError, headers: Mapping[str, str] | None = None) -> Response:
    status = HTTPStatus(error.status or 500)
    field = msgspec.UNSET if error.field is None else error.field
    problem = Problem(status.phrase, status.value, error.code, error.detail, field)
    if status == HTTPStatus.SERVICE_UNAVAILABLE:
        headers = {"Retry-After": str(RETRY_AFTER_SECONDS)}
    return Response(msgspec.json.encode(problem), status, headers, PROBLEM)


def add_handlers(app: FastAPI) -> None:
    @app.exception_handler(GradserveError)
    async def refused(request: Request, error: GradserveError) -> Response:
        return problem_response(error)

    @app.exception_handler(HTTPException)
    async def unrouted(request: Request, exception: HTTPException) -> Response:
        path = quote(request.scope["path"])
        allowed = (exception.headers or {}).get("Allow")
        hint = f"use {allowed}" if allowed else "/docs lists the routes"
        error = GradserveError(f"there is no {request.method} {path}; {hint}")
        error.status = exception.status_code
        error.code = HTTPStatus(exception.status_code).name.lower()
        return problem_response(error, exception.headers)
