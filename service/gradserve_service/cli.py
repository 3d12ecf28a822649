"""The `gradserve` command. It must load on a bare install, so server packages are imported late."""

import os
from importlib.util import find_spec
from typing import Any

import click

from gradserve.commands.calls import COMMANDS
from gradserve_service.flags import filled, flags_for
from gradserve_service.settings import Listening, Settings

KEYS_VARIABLE = "GRADSERVE_API_KEYS"
SERVER_PACKAGES = ("fastapi", "fastapi_offline", "httptools", "numba", "prometheus_client")


class _NeedsServerExtra(click.Command):
    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        missing = [name for name in SERVER_PACKAGES if not find_spec(name)]
        if missing and "--help" not in args:
            hint = "install gradserve with its server extra, as in: pip install '.[server]'"
            raise click.ClickException(f"{missing[0]} is missing; {hint}")
        return super().parse_args(ctx, args)


@click.group(commands=COMMANDS)
@click.version_option(package_name="gradserve")
def main() -> None:
    """Exact gradients from GPU kernels, over HTTP."""


@main.command(cls=_NeedsServerExtra)
@flags_for(Listening, Settings)
def serve(**given: Any) -> None:
    """Start the service. GRADSERVE_API_KEYS has the keys, with commas between them."""
    from gradserve_service.server import run

    run(filled(Settings, given | {"api_keys": _api_keys()}), filled(Listening, given))


def _api_keys() -> tuple[str, ...]:
    """There is no flag for them, since other users can read a command line."""
    text = os.environ.get(KEYS_VARIABLE, "")
    keys = tuple(filter(None, map(str.strip, text.split(","))))
    if text and not keys:
        raise click.ClickException(f"{KEYS_VARIABLE} is set, but holds no key")
    if not all(key.isascii() and key.isprintable() for key in keys):
        raise click.ClickException(f"{KEYS_VARIABLE} must be printable ASCII keys, between commas")
    return keys
