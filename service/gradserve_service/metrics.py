"""Prometheus metrics. Label values come from fixed sets, so callers cannot add time series."""

from bisect import bisect_left
from collections import defaultdict
from collections.abc import Callable
from itertools import accumulate
from time import time

from prometheus_client import CollectorRegistry, Gauge, Metric, ProcessCollector
from prometheus_client.core import CounterMetricFamily, HistogramMetricFamily
from prometheus_client.registry import Collector
from prometheus_client.utils import floatToGoString

from gradserve_kernels.runtime.compiling import kernels_ready
from gradserve_service.http.exchange import Exchange
from gradserve_service.logs import dropped_log_lines
from gradserve_service.service import Service

BUCKETS = (0.0001, 0.0003, 0.001, 0.003, 0.01, 0.03, 0.1, 0.3, 1, 3, 10, 30)


class _DroppedLines(Collector):
    def collect(self) -> list[CounterMetricFamily]:
        about = "Log lines that stderr did not take."
        return [CounterMetricFamily("gradserve_dropped_log_lines", about, dropped_log_lines())]


class _Traffic(Collector):
    """Counts requests in plain numbers. Use it only on the event loop.

    The library's own counters take a lock for each addition, which adds a fifth to a small call.
    """

    def __init__(self) -> None:
        self._created = time()
        self._requests = defaultdict[tuple[str, str], int](int)
        self._received = self._sent = 0
        # Each phase has a count for each bucket, one for the rest, and then the sum of its times.
        self._phases = defaultdict[str, list[float]](lambda: [0] * (len(BUCKETS) + 2))

    def add(self, exchange: Exchange) -> None:
        self._requests[exchange.route, exchange.code] += 1
        self._received += exchange.received
        self._sent += exchange.sent
        if "upload" in exchange.phases or "download" in exchange.phases:
            for phase, seconds in exchange.phases.items():
                counts = self._phases[phase]
                counts[bisect_left(BUCKETS, seconds)] += 1
                counts[-1] += seconds

    def collect(self) -> list[Metric]:
        about = "Requests that have ended."
        requests = CounterMetricFamily("gradserve_requests", about, labels=["route", "code"])
        for labels, count in self._requests.items():
            requests.add_metric(labels, count, self._created)
        moved = CounterMetricFamily("gradserve_bytes", "Bodies' bytes.", labels=["direction"])
        moved.add_metric(["received"], self._received, self._created)
        moved.add_metric(["sent"], self._sent, self._created)
        phases = HistogramMetricFamily("gradserve_phase_seconds", "Jobs' time.", labels=["phase"])
        bounds = [*map(floatToGoString, BUCKETS), "+Inf"]
        for phase, (*counts, total) in self._phases.items():
            phases.add_metric([phase], list(zip(bounds, accumulate(counts), strict=True)), total)
            phases.add_sample(f"{phases.name}_created", {"phase": phase}, self._created)
        return [requests, moved, phases]


class Metrics:
    def __init__(self, service: Service) -> None:
        self.registry = registry = CollectorRegistry()
        ProcessCollector(registry=registry)
        registry.register(_DroppedLines())
        self._traffic = _Traffic()
        registry.register(self._traffic)

        def gauge(name: str, about: str, label: str = "", **readers: Callable[[], float]) -> None:
            family = Gauge(f"gradserve_{name}", about, [label] if label else [], registry=registry)
            for value, reader in readers.items():
                (family.labels(value) if label else family).set_function(reader)

        admission, pool = service.admission, service.pool
        gauge("ready", "1 while /health/ready passes.", now=lambda: service.lifecycle.is_ready)
        gauge("in_flight", "Requests served or waiting.", now=lambda: admission.in_flight)
        gauge("refs", "Unnamed tensors.", now=lambda: len(service.store))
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
            named=lambda: service.named.copies.nbytes,
        )

    def record(self, exchange: Exchange) -> None:
        self._traffic.add(exchange)
