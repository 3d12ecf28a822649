"""Turns errors into RFC 9457 problem documents."""

from collections.abc import Mapping
from http import HTTPStatus
from typing import NoReturn

import msgspec
from fastapi import Request, Response
from starlette.exceptions import HTTPException
from starlette.routing import Match

from gradserve.http.wire import PROBLEM
from gradserve_core.errors import GradserveError, quote

_HEADERS = {
    HTTPStatus.UNAUTHORIZED: {"WWW-Authenticate": "Bearer"},
    HTTPStatus.REQUEST_TIMEOUT: {"Connection": "close"},
    HTTPStatus.SERVICE_UNAVAILABLE: {"Retry-After": "1"},
}


class Problem(msgspec.Struct, omit_defaults=True):
    """An error. `code` is stable, `detail` is for people, `field` is the argument at fault."""

    title: str
    status: int
    code: str
    detail: str
    field: str | msgspec.UnsetType = msgspec.UNSET


def problem_response(error: GradserveError) -> Response:
    status = HTTPStatus(error.status or 500)
    field = msgspec.UNSET if error.field is None else error.field
    problem = Problem(status.phrase, status.value, error.code, error.detail, field)
    headers = error.headers if isinstance(error, _UnroutedError) else _HEADERS.get(status)
    return Response(msgspec.json.encode(problem), status, headers, PROBLEM)


class _UnroutedError(GradserveError):
    headers: Mapping[str, str] | None


async def refuse_unrouted(request: Request, exception: Exception) -> NoReturn:
    """Turns FastAPI's own routing errors, such as 404 and 405, into gradserve's errors."""
    assert isinstance(exception, HTTPException)
    # Starlette names only the methods of the first route that has this path.
    routes = [each for each in request.app.routes if each.matches(request.scope)[0] != Match.NONE]
    methods = {method for each in routes for method in getattr(each, "methods", ("GET", "HEAD"))}
    is_known = exception.status_code == HTTPStatus.METHOD_NOT_ALLOWED
    allowed = ", ".join(sorted(methods)) if is_known else ""
    hint = f"use {allowed}" if allowed else "/docs lists the routes"
    error = _UnroutedError(f"there is no {request.method} {quote(request.scope['path'])}; {hint}")
    error.status, error.headers = exception.status_code, {"Allow": allowed} if allowed else None
    error.code = HTTPStatus(exception.status_code).name.lower()
    raise error
