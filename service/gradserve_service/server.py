"""Runs the app in this process, on uvicorn."""

import logging
import socket
from pathlib import Path

import click
import numpy as np
import uvicorn

from gradserve_kernels.devices import DeviceUnavailableError, open_device
from gradserve_kernels.ops.cumprod import cumprod
from gradserve_service.app import create_app
from gradserve_service.connections import Connection
from gradserve_service.settings import Limits

# Longer than clients and proxies keep an idle connection, so that they are the ones to close it.
KEEP_ALIVE_SECONDS = 75

log = logging.getLogger("gradserve")


def run(host: str, port: int, uds: str | None, device_name: str, limits: Limits) -> None:
    logging.basicConfig(level=logging.INFO, format="%(levelname)s: %(message)s")
    if uds is not None:
        _check_socket_path(uds)
    try:
        device = open_device(device_name)
    except DeviceUnavailableError as error:
        raise click.ClickException(f"cannot use that device: {error}") from error
    try:
        device.run_from_host(cumprod(np.ones(1), np.ones(1), axis=0), {"x_grad": np.empty(1)})
    except (RuntimeError, OSError) as error:
        hint = "NUMBA_CACHE_DIR and CUPY_CACHE_DIR say where compiled kernels are written"
        raise click.ClickException(f"{device.name} cannot run a kernel: {error}; {hint}") from error
    log.info("Computing on %s (%s)", device.name, device.description)
    app = create_app(device, limits)
    uvicorn.run(
        app,
        host=host,
        port=port,
        uds=uds,
        http=Connection,  # type: ignore[arg-type]
        ws="none",
        log_config=None,
        timeout_keep_alive=KEEP_ALIVE_SECONDS,
        # Each of these would show in a small call's time.
        access_log=False,
        server_header=False,
        proxy_headers=False,
    )


def _check_socket_path(path: str) -> None:
    if not Path(path).parent.is_dir():
        raise click.ClickException(f"cannot listen on {path}: its folder does not exist")
    # asyncio would take the path over, and leave the server that has it running but unreachable.
    with socket.socket(socket.AF_UNIX) as probe:
        if probe.connect_ex(path) == 0:
            raise click.ClickException(f"cannot listen on {path}: another server does")
