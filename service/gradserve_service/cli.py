"""The `gradserve` command. It must load on a bare install, so server packages are imported late."""

import platform
from importlib.util import find_spec
from typing import Any

import click

from gradserve.commands import calls, named
from gradserve_service.config.flags import flags_for, from_flags
from gradserve_service.config.reading import CLUSTER_FLAGS, cluster_settings, read_settings
from gradserve_service.config.settings import Listening, Settings

SERVER_PACKAGES: tuple[str, ...] = ("fastapi", "fastapi_offline", "httptools", "msgpack", "numba")
SERVER_PACKAGES += ("prometheus_client", "threadpoolctl", "xxhash")


class _NeedsExtras(click.Command):
    """A server command, which first checks the platform and that its extras are installed."""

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


@click.group(commands=[*calls.COMMANDS, *named.COMMANDS])
@click.version_option(package_name="gradserve")
def main() -> None:
    """Exact gradients from GPU kernels, over HTTP."""


@main.command(cls=_NeedsExtras)
@flags_for(Listening, Settings)
def serve(**given: Any) -> None:
    """Start the service.

    GRADSERVE_API_KEYS has the keys, with commas between them. GRADSERVE_OWNER_KEYS may have more,
    each as OWNER=KEY, so that a key can be replaced and keep its named tensors.
    """
    from gradserve_service.server import run

    run(read_settings(given), from_flags(Listening, given))


@main.command(cls=_NeedsExtras)
@click.option(
    "--address",
    help="A running Ray cluster, as HOST:PORT or auto. Without it one starts on this machine.",
    envvar="GRADSERVE_ADDRESS",
    show_envvar=True,
)
@CLUSTER_FLAGS
def cluster(address: str | None, **given: Any) -> None:
    """Start the service on Ray Serve, with a replica for each GPU. Limits are each replica's."""
    from gradserve_service.cluster.launch import run

    run(*cluster_settings(given), address)
