"""Runs the service in this process, on uvicorn, and ends the process."""

import asyncio
import os
import signal
import socket
import ssl
import sys
import threading
from functools import partial
from ipaddress import ip_address
from pathlib import Path
from types import FrameType
from typing import NoReturn

import anyio
import click
import uvicorn

from gradserve_service.app import create_app
from gradserve_service.connections import Connection
from gradserve_service.logs import log, log_as_json
from gradserve_service.service import Service, StartError
from gradserve_service.settings import Listening, Settings

DEVICE_LOST_STATUS = 70
# For last words: a lost device's to callers and probes, or a drained server's goodbyes.
LINGER_SECONDS = 2
# Python's 5 ms, paid each time the loop wants the GIL back, would add up in a probe's answer.
SWITCH_SECONDS = 0.0005


def run(settings: Settings, listening: Listening) -> None:
    log_as_json(listening.log_level)
    try:
        check_exposure(settings, listening)
        tls = _tls_context(listening)
        service = Service(settings)
    except StartError as error:
        raise click.ClickException(str(error)) from error
    sys.setswitchinterval(SWITCH_SECONDS)
    config = uvicorn.Config(
        create_app(service),
        host=listening.host,
        port=listening.port,
        uds=listening.uds or None,
        ssl_context_factory=(lambda config, default: tls) if tls else None,
        http=partial(Connection, listening.keep_alive_seconds),  # type: ignore[arg-type]
        ws="none",
        log_config=None,
        timeout_keep_alive=listening.keep_alive_seconds,  # type: ignore[arg-type]
        access_log=False,
        server_header=False,
        proxy_headers=False,
    )
    _Server(config, service, listening.drain_seconds).run()


class _Server(uvicorn.Server):
    """Keeps listening while it drains, so that callers hear why they are refused."""

    def __init__(self, config: uvicorn.Config, service: Service, drain_seconds: float) -> None:
        super().__init__(config)
        self._service, self._lifecycle = service, service.lifecycle
        self._drain_seconds = drain_seconds

    def handle_exit(self, sig: int, frame: FrameType | None) -> None:
        if not self._lifecycle.is_draining:
            self._lifecycle.is_draining = self.should_exit = True
            # On a thread, so that no stuck kernel, loop or log can put it off.
            threading.Timer(self._drain_seconds, self._end).start()
        elif sig == signal.SIGINT:
            self._end()

    async def on_tick(self, counter: int) -> bool:
        if self._lifecycle.fault:
            await asyncio.sleep(min(LINGER_SECONDS, self._drain_seconds))
            self._end()
        return await super().on_tick(counter)

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        admission, connections = self._service.admission, self.server_state.connections
        log.info("draining", extra={"in_flight": admission.in_flight})
        while admission.in_flight or any(c.transport.get_write_buffer_size() for c in connections):
            await asyncio.sleep(0.02)
        # An idle peer never answers the goodbye that TLS waits for.
        with anyio.move_on_after(LINGER_SECONDS):
            await super().shutdown(sockets)
        log.info("drained")
        self._end()

    def _end(self) -> NoReturn:
        # An ordinary exit would wait for the threads that compile or compute.
        os._exit(DEVICE_LOST_STATUS if self._lifecycle.fault else 0)


def check_exposure(settings: Settings, listening: Listening) -> None:
    if listening.uds:
        _check_socket_path(listening.uds)
        return
    try:
        found = socket.getaddrinfo(listening.host, None) if listening.host else []
    except (OSError, UnicodeError) as error:
        raise StartError(f"cannot listen on {listening.host!r}: {error}") from error
    is_local = found and all(ip_address(entry[4][0]).is_loopback for entry in found)
    if not (is_local or settings.api_keys or listening.allow_no_keys):
        raise StartError(
            f"anyone who reaches {listening.host!r} could use this server; "
            "set GRADSERVE_API_KEYS, or pass --allow-no-keys if something else guards it"
        )


def _check_socket_path(path: str) -> None:
    if not Path(path).parent.is_dir():
        raise StartError(f"cannot listen on {path}: its folder does not exist")
    if Path(path).exists() and not Path(path).is_socket():
        raise StartError(f"cannot listen on {path}: it exists, and is not a socket")
    # asyncio would take the path over, and leave the server that has it running but unreachable.
    with socket.socket(socket.AF_UNIX) as probe:
        if probe.connect_ex(path) == 0:
            raise StartError(f"cannot listen on {path}: another server does")


def _tls_context(listening: Listening) -> ssl.SSLContext | None:
    if not listening.tls_cert:
        if listening.tls_key or listening.tls_client_ca:
            raise StartError("--tls-key and --tls-client-ca need --tls-cert")
        return None
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    try:
        context.load_cert_chain(listening.tls_cert, listening.tls_key or None, password="")
        if listening.tls_client_ca:
            context.load_verify_locations(listening.tls_client_ca)
            context.verify_mode = ssl.CERT_REQUIRED
    except OSError as error:
        hint = "they must be PEM, with a key that matches and has no password"
        raise StartError(f"cannot use the --tls files: {error}; {hint}") from error
    return context
