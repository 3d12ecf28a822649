"""Wraps the service as one Ray Serve replica."""

import math
import os
import sys

import ray
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from gradserve_service.app import create_app
from gradserve_service.config.settings import Settings
from gradserve_service.logs import log_as_json
from gradserve_service.service import SWITCH_SECONDS, Service


class Replica:
    def __init__(self, settings: Settings, most_replicas: int, is_proxied: bool) -> None:
        log_as_json(settings.log_level)
        sys.setswitchinterval(SWITCH_SECONDS)
        node, self._is_proxied = ray.get_runtime_context().get_node_id(), is_proxied
        usable = [n for n in ray.nodes() if n["Alive"] and n["Resources"].get("CPU")]
        gpus = {each["NodeID"]: each["Resources"].get("GPU", 0) for each in usable}
        sharers = gpus[node] if ray.get_gpu_ids() else most_replicas / len(usable)
        self._service = Service(settings, math.ceil(sharers))
        # Ray sends requests as soon as this returns.
        self._service.warm_up()
        self._name = f"{node[:8]}/{os.getpid()}".encode()

    async def check_health(self) -> None:
        self._service.lifecycle.check_device()

    def __serve_build_asgi_app__(self) -> ASGIApp:
        app = create_app(self._service)

        async def adapted(scope: Scope, receive: Receive, send: Send) -> None:
            async def adapt(message: Message) -> None:
                if message["type"] == "http.response.start":
                    # Ray echoes the request's id itself.
                    headers = [each for each in message["headers"] if each[0] != b"x-request-id"]
                    message["headers"] = [*headers, (b"x-replica", self._name)]
                elif self._is_proxied and "body" in message:
                    # The body is pickled on its way to the proxy, and a memoryview cannot be.
                    message["body"] = bytes(message["body"])
                await send(message)

            await app(scope, receive, adapt)

        return adapted
