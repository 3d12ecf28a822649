"""Builds the Serve application: how many replicas it has, where they run, and their limits."""

from typing import Any

import ray
from ray import serve

from gradserve_service.cluster.replica import Replica
from gradserve_service.config.settings import Scaling, Settings, StartError

NAME = "gradserve"
_BY_SESSION = {
    "request_router_class": "ray.serve.experimental.consistent_hash_router.ConsistentHashRouter",
    "request_router_kwargs": {"num_fallback_replicas": 0},
}


def check_scaling(settings: Settings, scaling: Scaling) -> None:
    if settings.device not in ("auto", "cpu", "cuda"):
        raise StartError("a cluster's --device is auto, cpu or cuda, since Ray picks each GPU")
    if 0 < (most := scaling.max_replicas) < scaling.min_replicas:
        raise StartError(f"--min-replicas is {scaling.min_replicas}, but --max-replicas is {most}")


def application(settings: Settings, scaling: Scaling, may_grow: bool = True) -> Any:
    """Returns the application. `may_grow` says that replicas can wait for Ray to add nodes."""
    nodes = [node["Resources"] for node in ray.nodes() if node["Alive"]]
    gpus = int(sum(each.get("GPU", 0) for each in nodes))
    uses_gpus = settings.device == "cuda" or (settings.device == "auto" and gpus > 0)
    kind = "GPU" if uses_gpus else "CPU"
    room = gpus if uses_gpus else sum(each.get("CPU", 0) >= 1 for each in nodes)
    if not (room or scaling.max_replicas):
        raise StartError(f"Ray has no {kind}; if it can add nodes, give --max-replicas")
    most = scaling.max_replicas or max(room, scaling.min_replicas)
    least = scaling.min_replicas or max(1, min(room, most))
    if not may_grow and least > (count := int(sum(each.get(kind, 0) for each in nodes))):
        raise StartError(f"{least} replicas need a {kind} each, and this machine has {count}")

    is_proxied = scaling.ingress == "proxy"
    deployment = serve.deployment(
        serve.ingress()(Replica),
        name=NAME,
        ray_actor_options={"num_gpus": int(uses_gpus), "num_cpus": 1},
        autoscaling_config={
            "min_replicas": least,
            "max_replicas": most,
            "target_ongoing_requests": 4,
        },
        # This exceeds the service's own limit, so that callers get its refusal and not Ray's.
        max_ongoing_requests=2 * settings.max_in_flight,
        max_queued_requests=settings.max_in_flight,
        health_check_period_s=1,
        graceful_shutdown_timeout_s=settings.drain_seconds,
        logging_config={"enable_access_log": False},
        **({"request_router_config": _BY_SESSION} if is_proxied else {}),
    )
    return deployment.bind(settings, most, is_proxied)
