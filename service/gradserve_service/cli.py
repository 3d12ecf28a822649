"""The `gradserve` command. It must load on a bare install, so server packages are imported late."""

from collections.abc import Callable
from typing import Any

import click

from gradserve_service.settings import Limits

SERVER_PACKAGES = {"fastapi", "fastapi_offline", "httptools", "numba", "starlette", "uvicorn"}


def setting(flag: str, text: str, default: object, kind: Any = None) -> Callable[[Any], Any]:
    variable = "GRADSERVE_" + flag.removeprefix("--").replace("-", "_").upper()
    return click.option(
        flag,
        help=text,
        default=default,
        type=kind,
        envvar=variable,
        show_default=True,
        show_envvar=True,
    )


BYTES = click.IntRange(min=1)


@click.group()
@click.version_option(package_name="gradserve")
def main() -> None:
    """Exact gradients from GPU kernels, over HTTP."""


@main.command()
@setting("--host", "The address to listen on.", "127.0.0.1")
@setting("--port", "The port to listen on; 0 takes a free one.", 8000, click.IntRange(0, 65535))
@setting("--uds", "Listen on this Unix socket instead.", None, click.Path(dir_okay=False))
@setting("--device", "auto, cpu, cuda or cuda:N. Only auto falls back to the CPU.", "auto")
@setting("--max-request-bytes", "The largest request body.", Limits.max_request_bytes, BYTES)
@setting("--max-reply-bytes", "The most tensor bytes in a reply.", Limits.max_reply_bytes, BYTES)
@setting("--max-json-bytes", "The most JSON, or number lists.", Limits.max_json_bytes, BYTES)
@setting("--max-pool-bytes", "The most host memory kept for reuse.", Limits.max_pool_bytes, BYTES)
def serve(host: str, port: int, uds: str | None, device: str, **limits: int) -> None:
    """Start the service."""
    try:
        from gradserve_service.server import run
    except ModuleNotFoundError as error:
        if error.name not in SERVER_PACKAGES:
            raise
        hint = "install gradserve with its server extra, as in: pip install '.[server]'"
        raise click.ClickException(f"{error.name} is missing; {hint}") from error
    run(host, port, uds, device, Limits(**limits))
