"""The `gradserve` command. It must load on a bare install, so server packages are imported late."""

import os
import platform
from importlib.util import find_spec
from typing import Any

import click

from gradserve.commands.calls import COMMANDS
from gradserve_service.flags import filled, flags_for
from gradserve_service.settings import Listening, Scaling, Settings

KEYS_VARIABLE = "GRADSERVE_API_KEYS"
SERVER_PACKAGES: tuple[str, ...] = ("fastapi", "fastapi_offline", "httptools", "msgpack", "numba")
SERVER_PACKAGES += ("prometheus_client", "threadpoolctl", "xxhash")


class _NeedsExtras(click.Command):
    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        if platform.system() == "Windows" and "--help" not in args:
            detail = "the server runs on Linux and macOS; on Windows, start it in WSL 2 or Docker"
            raise click.ClickException(f"{detail}. The client and the other commands work here")
        needed = dict.fromkeys(SERVER_PACKAGES, "server") | {"ray": "ray"}
        for name, extra in needed.items() if "--help" not in args else ():
            if (extra == "server" or self.name == "cluster") and not find_spec(name):
                hint = f"install gradserve with its {extra} extra, as in: pip install '.[{extra}]'"
                raise click.ClickException(f"{name} is missing; {hint}")
        return super().parse_args(ctx, args)


@click.group(commands=COMMANDS)
@click.version_option(package_name="gradserve")
def main() -> None:
    """Exact gradients from GPU kernels, over HTTP."""


@main.command(cls=_NeedsExtras)
@flags_for(Listening, Settings)
def serve(**given: Any) -> None:
    """Start the service. GRADSERVE_API_KEYS has the keys, with commas between them."""
    from gradserve_service.server import run

    run(_settings(given), filled(Listening, given))


@main.command(cls=_NeedsExtras)
@click.option(
    "--address",
    help="A running Ray cluster, as HOST:PORT or auto. Without it one starts on this machine.",
    envvar="GRADSERVE_ADDRESS",
    show_envvar=True,
)
@flags_for(Scaling, Listening, Settings, without=("uds", "tls_client_ca"))
def cluster(address: str | None, **given: Any) -> None:
    """Start the service on Ray Serve, with a replica for each GPU. Limits are each replica's."""
    from gradserve_service.cluster.launch import run

    run(*cluster_settings(given), address)


def cluster_settings(given: dict[str, Any]) -> tuple[Settings, Listening, Scaling]:
    return _settings(given), filled(Listening, given), filled(Scaling, given)


def _settings(given: dict[str, Any]) -> Settings:
    return filled(Settings, given | {"api_keys": _api_keys()})


def _api_keys() -> tuple[str, ...]:
    """There is no flag for them, since other users can read a command line."""
    text = os.environ.get(KEYS_VARIABLE, "")
    keys = tuple(filter(None, map(str.strip, text.split(","))))
    if text and not keys:
        raise click.ClickException(f"{KEYS_VARIABLE} is set, but holds no key")
    if not all(key.isascii() and key.isprintable() for key in keys):
        raise click.ClickException(f"{KEYS_VARIABLE} must be printable ASCII keys, between commas")
    return keys
