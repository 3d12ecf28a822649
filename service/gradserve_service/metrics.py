"""Prometheus metrics. Label values come from fixed sets, so callers cannot add time series."""

from collections.abc import Callable
from functools import cache
from typing import Any

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, ProcessCollector
from prometheus_client.core import CounterMetricFamily
from prometheus_client.registry import Collector

from gradserve_kernels.runtime.compiling import kernels_ready
from gradserve_service.http.exchange import Exchange
from gradserve_service.logs import dropped_log_lines
from gradserve_service.service import Service

BUCKETS = (0.0001, 0.0003, 0.001, 0.003, 0.01, 0.03, 0.1, 0.3, 1, 3, 10, 30)


class _DroppedLines(Collector):
    def collect(self) -> list[CounterMetricFamily]:
        about = "Log lines that stderr did not take."
        return [CounterMetricFamily("gradserve_dropped_log_lines", about, dropped_log_lines())]


class Metrics:
    def __init__(self, service: Service) -> None:
        self.registry = registry = CollectorRegistry()
        ProcessCollector(registry=registry)
        registry.register(_DroppedLines())
        self._requests = Counter(
            "gradserve_requests", "Requests that have ended.", ["route", "code"], registry=registry
        )
        self._bytes = Counter("gradserve_bytes", "Bodies' bytes.", ["direction"], registry=registry)
        self._phases = Histogram(
            "gradserve_phase_seconds", "Jobs' time.", ["phase"], buckets=BUCKETS, registry=registry
        )

        def gauge(name: str, about: str, label: str = "", **readers: Callable[[], float]) -> None:
            family = Gauge(f"gradserve_{name}", about, [label] if label else [], registry=registry)
            for value, reader in readers.items():
                (family.labels(value) if label else family).set_function(reader)

        admission, pool = service.admission, service.pool
        gauge("ready", "1 while /health/ready passes.", now=lambda: service.lifecycle.is_ready)
        gauge("in_flight", "Requests served or waiting.", now=lambda: admission.in_flight)
        gauge("refs", "Resident tensors.", now=lambda: len(service.store))
        gauge("programs", "Prepared programs.", now=lambda: len(service.programs))
        gauge("kernels", "Kernels compiled or loaded from disk.", now=kernels_ready)
        gauge(
            "queued",
            "Requests that wait.",
            "for",
            memory=lambda: admission.waiting,
            worker=lambda: service.executor.waiting,
        )
        gauge(
            "host_bytes",
            "Memory for bodies and replies; pinned on a GPU.",
            "kind",
            budget=lambda: admission.budget.host,
            claimed=lambda: admission.claimed.host,
            held=lambda: pool.held,
            lent=lambda: pool.lent,
        )
        gauge(
            "device_bytes",
            "Memory for computing.",
            "kind",
            budget=lambda: admission.budget.device,
            claimed=lambda: admission.claimed.device,
            held=service.device.held_memory,
            stored=lambda: admission.stored,
        )

    def record(self, exchange: Exchange) -> None:
        _series(self._requests, exchange.route, exchange.code).inc()
        _series(self._bytes, "received").inc(exchange.received)
        _series(self._bytes, "sent").inc(exchange.sent)
        if not exchange.phases.keys().isdisjoint(("upload", "download")):
            for phase, seconds in exchange.phases.items():
                _series(self._phases, phase).observe(seconds)


@cache
def _series(metric: Counter | Histogram, *labels: str) -> Any:
    """Looking a series up takes longer than adding to it."""
    return metric.labels(*labels)
