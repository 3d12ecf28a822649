"""Connects a command to its server, and reports errors as the shell expects."""

import os
from collections.abc import Iterator
from contextlib import contextmanager

import click

from gradserve.clients import Client
from gradserve.http.destination import DEFAULT_URL, URL_VARIABLE
from gradserve_core.errors import GradserveError

KEY_VARIABLE = "GRADSERVE_API_KEY"
CONNECTION = [
    click.Option(
        ["--url"],
        default=DEFAULT_URL,
        envvar=URL_VARIABLE,
        help=f"The server. Its key comes from {KEY_VARIABLE}.",
        show_default=True,
        show_envvar=True,
    ),
    click.Option(["--tls-ca"], metavar="FILE", help="Trust these PEM authorities."),
]
# A server's advice names the client's methods.
_COMMAND_OF_METHOD = {
    "client.tensors()": "`gradserve ls`",
    "client.delete(name)": "`gradserve rm NAME`",
    "client.clear()": "`gradserve rm --unnamed`",
}


class _Failure(click.ClickException):
    # Exit status 1 is reserved for a gradient that is past its tolerance.
    exit_code = 2


@contextmanager
def connected(url: str, tls_ca: str | None) -> Iterator[Client]:
    try:
        with Client(url, os.environ.get(KEY_VARIABLE), tls=tls_ca, progress=True) as client:
            yield client
    except GradserveError as error:
        hint = f"; set {KEY_VARIABLE}" if error.status == 401 else ""
        detail = error.detail
        for method, command in _COMMAND_OF_METHOD.items():
            detail = detail.replace(method, command)
        raise _Failure(detail + hint) from error
