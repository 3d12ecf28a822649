"""Makes a request that stores or frees tensors take effect once, however often it is sent.

A caller names such a request with an `Idempotency-Key`. What the request did is kept as a receipt,
and a repeat gets the same reply.
"""

import asyncio
from collections import defaultdict
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from typing import Any
from weakref import WeakValueDictionary

import anyio
from cachetools import TTLCache
from xxhash import xxh3_128_digest

from gradserve_core.errors import InvalidArgumentError
from gradserve_service.http.exchange import LONGEST_ID, Exchange

HEADER = "Idempotency-Key"
_HEADER = HEADER.lower()
# One API key's receipts may name this many tensors in all. Past that, its oldest are dropped.
MOST_TENSORS = 65536
# A reply that is kept as bytes counts as one tensor for each so many of them.
BYTES_PER_TENSOR = 1024
# Hashing a body this long takes as long as handing it to a thread.
HASHED_ON_THE_LOOP = 1 << 20


class Receipt:
    """What a request did. `stored` describes the tensors that it stored, by their outputs' names.

    `reply` is kept only if it holds no tensor's elements. Otherwise a repeat computes those anew.
    A call that freed its inputs cannot, so it keeps its whole reply as `encoded`.
    """

    def __init__(self, request: object = None) -> None:
        self.request = request
        self.reply: object = None
        self.encoded = b""
        self.stored: dict[str, Any] = {}

    @property
    def refs(self) -> list[str]:
        return [each["ref"] for each in self.stored.values()]


class Receipts:
    """Keeps each API key's receipts apart from the others'. Use it only on the event loop."""

    def __init__(self, seconds: float) -> None:
        self._by_key: defaultdict[int, TTLCache[str, Receipt]] = defaultdict(
            lambda: TTLCache(MOST_TENSORS, seconds, getsizeof=_cache_size)
        )
        self._running: WeakValueDictionary[tuple[int, str], asyncio.Lock] = WeakValueDictionary()

    @asynccontextmanager
    async def of(self, exchange: Exchange, body: memoryview) -> AsyncIterator[Receipt]:
        """Gives the request's receipt, which is kept if the block fills it in."""
        if not (name := exchange.headers.get(_HEADER)):
            yield Receipt()
            return
        if len(name) > LONGEST_ID:
            raise InvalidArgumentError(f"{HEADER} may have {LONGEST_ID} characters", HEADER)
        request = (exchange.scope["method"], exchange.scope["path"], await _digest(body))
        # A repeat may come while the first try is still running, and then waits for its outcome.
        async with self._running.setdefault((exchange.key, name), asyncio.Lock()):
            receipt = self._by_key[exchange.key].get(name) or Receipt(request)
            if receipt.request != request:
                detail = f"that {HEADER} came with another request; give each request its own"
                raise InvalidArgumentError(detail, HEADER)
            yield receipt
            self.keep(exchange, receipt)

    def first_of(self, exchange: Exchange, body: memoryview) -> Receipt | None:
        """Gives a small request's receipt without waiting, or None unless this is its first try."""
        if not (name := exchange.headers.get(_HEADER)):
            return Receipt()
        is_known = name in self._by_key[exchange.key] or (exchange.key, name) in self._running
        if is_known:
            return None
        return Receipt((exchange.scope["method"], exchange.scope["path"], xxh3_128_digest(body)))

    def keep(self, exchange: Exchange, receipt: Receipt) -> None:
        """Keeps the receipt if the request has a name and has done anything."""
        if receipt.request and (receipt.reply is not None or receipt.stored or receipt.encoded):
            self._by_key[exchange.key][exchange.headers[_HEADER]] = receipt

    def expire(self) -> None:
        for kept in self._by_key.values():
            kept.expire()


def _cache_size(receipt: Receipt) -> int:
    size = max(1, len(receipt.stored), len(receipt.encoded) // BYTES_PER_TENSOR)
    return min(size, MOST_TENSORS)


async def _digest(body: memoryview) -> bytes:
    if len(body) <= HASHED_ON_THE_LOOP:
        return xxh3_128_digest(body)
    return await anyio.to_thread.run_sync(xxh3_128_digest, body)
