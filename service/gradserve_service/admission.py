"""Shares out host and device memory among requests, before they allocate any."""

import asyncio
from typing import NamedTuple, Self

from gradserve_core.errors import BusyError, TooLargeError
from gradserve_service.settings import Settings

# A claim under this share of each budget cannot starve a large one, so it need not queue.
SMALL_SHARE = 1024
# Small claims may pass a budget by this share of it, so that large ones never shut them out.
OVERDRAFT_SHARE = 64


class Memory(NamedTuple):
    host: int = 0
    device: int = 0


class Claim:
    """A request's place in the server, and the memory that it may use, until the block ends."""

    def __init__(self, admission: "Admission") -> None:
        self._admission = admission
        self.held = Memory()

    async def grow(self, total: Memory) -> None:
        await self._admission.grant(self, total)

    def shrink(self, total: Memory) -> None:
        self._admission.assign(self, total)
        self._admission.serve_queue()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self._admission.in_flight -= 1
        self.shrink(Memory())


class _Wish(NamedTuple):
    total: Memory
    is_granted: "asyncio.Future[bool]"


class Admission:
    """For the event loop's thread.

    A request claims its body first, and the rest once its job is known. Those that hold a body go
    first, since they are about to free it. Newcomers go in order, so a large one does not starve.
    """

    def __init__(self, settings: Settings) -> None:
        self.budget = Memory(settings.max_host_bytes, settings.max_device_bytes)
        self.claimed = self._peak = Memory()
        self.in_flight = 0
        # What resident tensors have of the device's budget.
        self.stored = 0
        self._settings = settings
        self._queue: dict[Claim, _Wish] = {}

    @property
    def waiting(self) -> int:
        return len(self._queue)

    def enter(self) -> Claim:
        if self.in_flight >= self._settings.max_in_flight:
            raise BusyError(f"the server has {self.in_flight:,} requests in hand, its most")
        self.in_flight += 1
        return Claim(self)

    async def grant(self, claim: Claim, total: Memory) -> None:
        for kind, needed, most in zip(Memory._fields, total, self.budget, strict=True):
            if needed > most:
                detail = f"the request needs {needed:,} bytes of {kind} memory"
                raise TooLargeError(f"{detail}; the server's max_{kind}_bytes is {most:,}")
        if total.device + self.stored > self.budget.device and not self._is_small(total):
            detail = f"the request needs {total.device:,} bytes of device memory"
            raise BusyError(f"{detail}, but resident tensors have {self.stored:,} of the budget")
        if self._fits(claim, total) and (not self._queue or self._is_small(total)):
            self.assign(claim, total)
            return
        loop = asyncio.get_running_loop()
        wish = self._queue[claim] = _Wish(total, loop.create_future())
        timer = loop.call_later(self._settings.queue_seconds, self._answer, claim, False)
        try:
            self.serve_queue()
            if not await wish.is_granted:
                raise BusyError("other requests have the memory that this one needs")
        finally:
            timer.cancel()
            self._queue.pop(claim, None)

    def assign(self, claim: Claim, total: Memory) -> None:
        self.claimed, claim.held = self._after(claim, total), total
        self._peak = Memory(*map(max, self._peak, self.claimed))

    def take_peak(self) -> Memory:
        """The most that was claimed at once since the last call."""
        peak, self._peak = self._peak, self.claimed
        return peak

    def serve_queue(self) -> None:
        is_blocked = False
        for claim in sorted(self._queue, key=lambda claim: not claim.held.host):
            total = self._queue[claim].total
            may_pass = not is_blocked or claim.held.host or self._is_small(total)
            if may_pass and self._fits(claim, total):
                self.assign(claim, total)
                self._answer(claim, True)
            else:
                is_blocked = True
        # If all that hold memory are waiting for more, the last to come has to give way.
        holders = [claim for claim in self._queue if claim.held.host]
        if holders and sum(claim.held.host for claim in holders) == self.claimed.host:
            self._answer(holders[-1], False)

    def _answer(self, claim: Claim, is_granted: bool) -> None:
        if (wish := self._queue.pop(claim, None)) and not wish.is_granted.done():
            wish.is_granted.set_result(is_granted)

    def _after(self, claim: Claim, total: Memory) -> Memory:
        claimed, held = self.claimed, claim.held
        return Memory(
            claimed.host - held.host + total.host, claimed.device - held.device + total.device
        )

    def _fits(self, claim: Claim, total: Memory) -> bool:
        (host, device), budget = self._after(claim, total), self.budget
        if self._is_small(total):
            host -= budget.host // OVERDRAFT_SHARE
            device -= budget.device // OVERDRAFT_SHARE
        elif self.claimed.host > claim.held.host and not total.device:
            # Bodies that left no room for a reply would be uploaded only to be refused.
            host += total.host // 2
        return host <= budget.host and device + self.stored <= budget.device

    def _is_small(self, total: Memory) -> bool:
        host, device = self.budget
        return total.host * SMALL_SHARE <= host and total.device * SMALL_SHARE <= device
