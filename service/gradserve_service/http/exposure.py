"""Checks where and how the service is about to listen."""

import socket
import ssl
from ipaddress import ip_address
from pathlib import Path

from gradserve_service.config.settings import Listening, Settings, StartError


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


def tls_context(listening: Listening) -> ssl.SSLContext | None:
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
