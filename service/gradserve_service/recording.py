"""Counts and logs the requests that have ended."""

import asyncio
import logging

from gradserve_service.http.exchange import Exchange
from gradserve_service.logs import log
from gradserve_service.metrics import Metrics

# Requests are recorded in batches this far apart. One by one, with cold caches, recording would
# take a fifth of a small call's time.
BATCH_SECONDS = 0.02
# Probes and scrapes come every few seconds, and would bury the rest of the log.
_QUIET_ROUTES = {"live", "ready", "metrics"}


class Recorder:
    """Only the event loop's thread may use it."""

    def __init__(self, metrics: Metrics) -> None:
        self._metrics = metrics
        self._ended: list[Exchange] = []

    def add(self, exchange: Exchange) -> None:
        if not self._ended:
            asyncio.get_running_loop().call_later(BATCH_SECONDS, self.flush)
        self._ended.append(exchange)

    def flush(self) -> None:
        ended, self._ended = self._ended, []
        for exchange in ended:
            self._record(exchange)

    def _record(self, exchange: Exchange) -> None:
        self._metrics.record(exchange)
        level = logging.DEBUG if exchange.route in _QUIET_ROUTES else logging.INFO
        if log.isEnabledFor(level):
            details = {
                "request_id": exchange.request_id,
                "route": exchange.route,
                "status": exchange.status,
                "code": exchange.code,
                "key": exchange.key,
                "client": (exchange.scope.get("client") or [None])[0],
                "received": exchange.received,
                "sent": exchange.sent,
                "ms": {name: round(1000 * n, 3) for name, n in exchange.phases.items()},
            }
            log.log(level, "request", extra=details)
