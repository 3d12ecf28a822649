"""Shares out host and device memory among requests and keys, before any is allocated."""

import asyncio
from collections import Counter, defaultdict
from typing import NamedTuple, Self

from gradserve_core.errors import BusyError, TooLargeError
from gradserve_service.config.settings import Settings

# A claim under this share of each budget cannot starve a large one, so it need not queue.
SMALL_SHARE = 1024
# Small claims may pass a budget by this share of it, so that large ones never shut them out.
OVERDRAFT_SHARE = 64
# Where there are several keys, one key's requests leave this share of each limit to the others.
OTHERS_SHARE = 8
HOST, DEVICE = range(2)


class Memory(NamedTuple):
    host: int = 0
    device: int = 0

    def replacing(self, old: "Memory", new: "Memory") -> "Memory":
        return Memory(self.host - old.host + new.host, self.device - old.device + new.device)


class Claim:
    """A request's place in the server, and the memory that it may use, until the block ends."""

    def __init__(self, admission: "Admission", key: int) -> None:
        self._admission, self.key = admission, key
        self.held = Memory()

    async def grow(self, total: Memory, is_body: bool = False) -> None:
        """Only one of the two kinds of memory may grow at a time."""
        if total != self.held:
            await self._admission.grant(_Wish(self, total, is_body))

    def shrink(self, total: Memory) -> None:
        self._admission.assign(self, total)
        self._admission.serve_queue()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self._admission.leave(self)


class _Wish(NamedTuple):
    claim: Claim
    total: Memory
    is_body: bool

    @property
    def kind(self) -> int:
        return DEVICE if self.total.device > self.claim.held.device else HOST

    @property
    def adds_to_a_body(self) -> bool:
        return self.kind == HOST and self.claim.held.host > 0


class Admission:
    """For the event loop's thread.

    A request claims its body, then its reply, and then, once it has a worker, the device's memory.
    Those that hold a body go first, since they are about to free it. Next is the key that holds
    least, so keys take turns. A key's own requests go in order, so a large one does not starve.
    """

    def __init__(self, settings: Settings) -> None:
        self.budget = Memory(settings.max_host_bytes, settings.max_device_bytes)
        self.claimed = self._peak = Memory()
        self.in_flight = 0
        # What resident tensors have of the device's budget.
        self.stored = 0
        self._settings, self._is_shared = settings, len(set(settings.api_keys)) > 1
        self._in_flight_by_key = Counter[int]()
        self._claimed_by_key = defaultdict[int, Memory](Memory)
        self._queue: dict[_Wish, asyncio.Future[bool]] = {}

    @property
    def waiting(self) -> int:
        return len(self._queue)

    def enter(self, key: int) -> Claim:
        free, own = self._settings.max_in_flight - self.in_flight, self._in_flight_by_key[key]
        if free <= 0:
            raise BusyError(f"the server has {self.in_flight:,} requests in hand, its most")
        # The more a key has, the more it must leave, so several floods still leave some room.
        if self._is_shared and own > (OTHERS_SHARE - 1) * (free - 1):
            raise BusyError(f"the server has {own:,} of this key's requests in hand, its share")
        self.in_flight += 1
        self._in_flight_by_key[key] += 1
        return Claim(self, key)

    def leave(self, claim: Claim) -> None:
        self.in_flight -= 1
        self._in_flight_by_key[claim.key] -= 1
        claim.shrink(Memory())

    def check(self, total: Memory) -> None:
        """Raises if waiting for other requests to end could not make room for that much."""
        for kind, needed, most in zip(Memory._fields, total, self.budget, strict=True):
            if needed > most:
                detail = f"the request needs {needed:,} bytes of {kind} memory"
                raise TooLargeError(f"{detail}; the server's max_{kind}_bytes is {most:,}")
        if total.device + self.stored > self.budget.device and not self._is_small(total):
            detail = f"the request needs {total.device:,} bytes of device memory"
            raise BusyError(f"{detail}, but resident tensors have {self.stored:,} of the budget")

    async def grant(self, wish: _Wish) -> None:
        self.check(wish.total)
        if self._fits(wish) and (not self._queue or self._is_small(wish.total)):
            self.assign(wish.claim, wish.total)
            return
        loop = asyncio.get_running_loop()
        is_granted = self._queue[wish] = loop.create_future()
        timer = loop.call_later(self._settings.queue_seconds, self._answer, wish, False)
        try:
            self.serve_queue()
            if not await is_granted:
                raise BusyError("other requests have the memory that this one needs")
        finally:
            timer.cancel()
            self._queue.pop(wish, None)

    def assign(self, claim: Claim, total: Memory) -> None:
        by_key = self._claimed_by_key
        by_key[claim.key] = by_key[claim.key].replacing(claim.held, total)
        self.claimed, claim.held = self.claimed.replacing(claim.held, total), total
        self._peak = Memory(*map(max, self._peak, self.claimed))

    def take_peak(self) -> Memory:
        """The most that was claimed at once since the last call."""
        peak, self._peak = self._peak, self.claimed
        return peak

    def serve_queue(self) -> None:
        # Each grant changes which key holds least, so the order is worked out anew after it.
        while wish := self._next_to_grant():
            self.assign(wish.claim, wish.total)
            self._answer(wish, True)
        # If all that hold memory are waiting for more, the last of the largest key has to give way.
        holders = [wish for wish in self._queue if wish.claim.held.host]
        if holders and sum(wish.claim.held.host for wish in holders) == self.claimed.host:
            self._answer(max(reversed(holders), key=self._held_by_key), False)

    def _next_to_grant(self) -> _Wish | None:
        # For each key and kind of memory, the first wish that has to wait.
        waiting: dict[tuple[int, int], _Wish] = {}
        for wish in sorted(self._queue, key=lambda n: (not n.adds_to_a_body, self._held_by_key(n))):
            may_pass = wish.adds_to_a_body or self._is_small(wish.total)
            is_behind = any(self._is_behind(wish, earlier) for earlier in waiting.values())
            if (may_pass or not is_behind) and self._fits(wish):
                return wish
            waiting.setdefault((wish.claim.key, wish.kind), wish)
        return None

    def _is_behind(self, wish: _Wish, earlier: _Wish) -> bool:
        """A key may use what is free, unless it already holds as much as a key that waits."""
        if wish.kind != earlier.kind:
            return False
        held = self._held_by_key(wish)
        return wish.claim.key == earlier.claim.key or held >= max(1, self._held_by_key(earlier))

    def _held_by_key(self, wish: _Wish) -> int:
        return self._claimed_by_key[wish.claim.key][wish.kind]

    def _answer(self, wish: _Wish, is_granted: bool) -> None:
        if (answer := self._queue.pop(wish, None)) and not answer.done():
            answer.set_result(is_granted)

    def _fits(self, wish: _Wish) -> bool:
        (claim, total, is_body), kind = wish, wish.kind
        budget, more = self.budget[kind], total[kind] - claim.held[kind]
        free = budget - self.claimed[kind] - more - (self.stored if kind == DEVICE else 0)
        if self._is_small(total):
            # A key that holds next to nothing gets in even if others have used up the overdraft.
            is_modest = (self._held_by_key(wish) + more) * SMALL_SHARE <= budget
            return is_modest or free + budget // OVERDRAFT_SHARE >= 0
        if is_body and self.claimed.host > claim.held.host:
            # Bodies that left no room for a reply would be uploaded only to be refused.
            free -= total.host // 2
        if self._is_shared and self._held_by_key(wish) > claim.held[kind]:
            free -= budget // OTHERS_SHARE
        return free >= 0

    def _is_small(self, total: Memory) -> bool:
        host, device = self.budget
        return total.host * SMALL_SHARE <= host and total.device * SMALL_SHARE <= device
