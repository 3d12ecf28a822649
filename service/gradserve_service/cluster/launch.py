"""Runs the application on a Ray cluster until this process is told to end."""

import os
import signal
import socket
import threading
from typing import Any

import click

from gradserve_service.cluster.variables import BY_INGRESS, HAPROXY_PORTS, ON_LOOPBACK
from gradserve_service.config.settings import Listening, Scaling, Settings, StartError
from gradserve_service.http.exposure import check_exposure, tls_context
from gradserve_service.logs import log, log_as_json


def run(settings: Settings, listening: Listening, scaling: Scaling, address: str | None) -> None:
    log_as_json(settings.log_level)
    os.environ.setdefault("RAY_USAGE_STATS_ENABLED", "0")
    os.environ |= BY_INGRESS[scaling.ingress] | ({} if address else ON_LOOPBACK)
    import ray
    from ray import serve

    from gradserve_service.cluster.application import NAME, application, check_scaling

    try:
        check_scaling(settings, scaling)
        http_options = _http_options(settings, listening, scaling)
        if not address:
            _check_ports_are_free(listening, scaling)
        own = {} if address else {"include_dashboard": False}
        ray.init(address or "local", runtime_env={"env_vars": BY_INGRESS[scaling.ingress]}, **own)
        if serve.status().proxies:
            raise StartError(
                "Serve already runs there, with its own settings; see `serve shutdown`"
            )
        machines = {node["NodeManagerAddress"] for node in ray.nodes() if node["Alive"]}
        if len(machines) > 1 and scaling.ingress == "direct" and listening.host != "0.0.0.0":
            raise StartError("across machines the direct ingress needs --host 0.0.0.0")
        app = application(settings, scaling, may_grow=bool(address))
    except (StartError, ConnectionError, ray.exceptions.RayError) as error:
        raise click.ClickException(str(error)) from error
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        serve.start("EveryNode", http_options)
        serve.run(app, name=NAME)
        scheme = "https" if listening.tls_cert else "http"
        log.info(f"Cluster running on {scheme}://{listening.host}:{listening.port}")
        threading.Event().wait()
    except KeyboardInterrupt:
        log.info("draining")
    except (RuntimeError, ray.exceptions.RayError) as error:
        raise click.ClickException(f"the replicas did not start: {error}") from error
    finally:
        # By itself, shutting down would stop the ingress before the replicas have drained.
        serve.delete(NAME)
        serve.shutdown()


def _check_ports_are_free(listening: Listening, scaling: Scaling) -> None:
    """Fails early on a port in use. Ray would take most of a minute, and may not name the port."""
    ports = {"--port": listening.port}
    if scaling.ingress == "direct":
        ports |= {name: int(os.environ.get(name, port)) for name, port in HAPROXY_PORTS.items()}
    family = socket.AF_INET6 if ":" in listening.host else socket.AF_INET
    for setting, port in ports.items():
        try:
            socket.create_server((listening.host, port), family=family).close()
        except OSError as error:
            raise StartError(f"cannot use port {port}, which {setting} sets: {error}") from error


def _http_options(settings: Settings, listening: Listening, scaling: Scaling) -> dict[str, Any]:
    check_exposure(settings, listening)
    if not listening.port:
        raise StartError("a cluster needs a --port other than 0, the same on every node")
    options = {
        "host": listening.host,
        "port": listening.port,
        "keep_alive_timeout_s": max(1, round(listening.keep_alive_seconds)),
    }
    if tls_context(listening):
        if scaling.ingress == "direct":
            raise StartError("Ray's direct ingress has no TLS; pass --ingress proxy")
        key = listening.tls_key or listening.tls_cert
        options |= {"ssl_certfile": listening.tls_cert, "ssl_keyfile": key}
    return options
