"""Shares the event loop's time among API keys.

Each pass of the loop serves every socket that is ready, but accepts only one new connection. If one
key had hundreds of requests served in a pass, it would take a tenth of a second. Another key's
small call needs several passes, and hundreds if it must connect behind that key's connections.
"""

import asyncio
from collections import defaultdict

# A key starts this many bytes of transfers in each pass, which the loop moves in under 1 ms.
BYTES_PER_PASS = 512 * 1024


class LoopTurns:
    """Spaces out each key's transfers by passes of the event loop.

    A pass of an idle loop takes microseconds, so a slow transfer does not delay later ones.
    """

    def __init__(self) -> None:
        self._locks = defaultdict[int, asyncio.Lock](asyncio.Lock)

    async def take(self, key: int, size: int) -> None:
        """Waits until the key may start a transfer. A larger `size` delays its next one more."""
        await (lock := self._locks[key]).acquire()
        _release_after(1 + size // BYTES_PER_PASS, lock)


def _release_after(passes: int, lock: asyncio.Lock) -> None:
    if passes:
        asyncio.get_running_loop().call_soon(_release_after, passes - 1, lock)
    else:
        lock.release()
