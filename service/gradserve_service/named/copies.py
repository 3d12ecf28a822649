"""Loads named tensors to the device when they are used, and evicts them when room is needed."""

import asyncio
import threading
import weakref
from collections import defaultdict
from collections.abc import AsyncIterator, Collection, Iterable
from contextlib import asynccontextmanager
from dataclasses import dataclass, field
from time import monotonic

import anyio

from gradserve_core.errors import BusyError, DamagedTensorError, StoreFullError, TooLargeError
from gradserve_core.parts import PART_BYTES, part_of
from gradserve_kernels.runtime.buffers import BufferPool, Bytes
from gradserve_kernels.runtime.device import Device
from gradserve_kernels.runtime.job import Array
from gradserve_kernels.runtime.machine import usable_cores
from gradserve_service.config.settings import Settings
from gradserve_service.execution.admission import Admission, Memory
from gradserve_service.execution.tracebacks import drop_tracebacks
from gradserve_service.logs import log
from gradserve_service.named.files import disk_errors
from gradserve_service.named.folder import DataFolder
from gradserve_service.named.records import Record, title_of
from gradserve_service.store.tensors import Store

# One thread checksums more slowly than a good disk reads, so a load uses up to this many.
MOST_THREADS = 8
LOADS_PER_KEY = 2


@dataclass(eq=False)
class Copy:
    """A named tensor on the device. `array` is None until `loading` has ended."""

    record: Record
    nbytes: int
    array: Array = None
    loading: asyncio.Task[None] | None = None
    last_used: float = field(default_factory=monotonic)
    # These stand for the requests that use it. They keep its memory even if it is evicted.
    users: set[int] = field(default_factory=set)
    # Its record was last compared with the folder's when this was the folder's newest change.
    compared_at: list[bytes] | None = None


class Copies:
    """Any thread may call `loaded`. Call the other methods only on the event loop."""

    def __init__(
        self,
        settings: Settings,
        folder: DataFolder,
        device: Device,
        pool: BufferPool,
        admission: Admission,
        store: Store,
    ) -> None:
        self._settings, self._folder, self._device, self._pool = settings, folder, device, pool
        self._admission, self._store = admission, store
        self._by_ref: dict[str, Copy] = {}
        # This counts each copy from the start of its load until its memory is freed.
        self.nbytes = 0
        self._freed, self._turn = asyncio.Event(), asyncio.Lock()
        self._comparing = threading.Lock()
        self._loaders = defaultdict[int, asyncio.Semaphore](
            lambda: asyncio.Semaphore(LOADS_PER_KEY)
        )

    def loaded(self, ref: str) -> Copy | None:
        copy = self._by_ref.get(ref)
        return copy if copy and copy.array is not None else None

    def check_room(self, key: int, used: Collection[Record], kept: int = 0) -> None:
        """Raises unless evictions could make room for these tensors, and for `kept` more bytes."""
        size, most = sum(each.type.nbytes for each in used), self._settings.max_store_bytes
        if not size or self._store.nbytes + size + kept <= most:
            return
        largest = title_of(max(used, key=lambda each: each.type.nbytes).name)
        what = largest if len(used) == 1 else f"{largest} and the request's other named tensors"
        detail = f"{size + kept:,} bytes on the device for {what}"
        detail += " and the results that are kept" * bool(kept)
        if size + kept > most:
            raise TooLargeError(f"the server needs {detail}, but its max_store_bytes is {most:,}")
        held = self._store.what_fills(key)
        raise StoreFullError(f"{detail} would pass max_store_bytes, {most:,}. {held}")

    def is_in_the_way(self, kept: int, claimed: int) -> bool:
        return bool(self.nbytes) and self._excess(self.nbytes, kept, claimed) > 0

    async def make_room(self, used: Collection[Copy], kept: int, claimed: int) -> None:
        """Evicts others than `used`, until `kept` bytes fit the store and `claimed` the budget.

        If no eviction could do that, nothing is evicted, and the limits' own checks say so.
        """
        own = sum(each.nbytes for each in used)
        async with self._queued():
            while self.is_in_the_way(kept, claimed) and self._excess(own, kept, claimed) <= 0:
                if victims := self._victims(used, kept, claimed):
                    await self._evict(victims)
                else:
                    self._freed.clear()
                    await self._freed.wait()

    async def load(self, key: int, records: Collection[Record]) -> dict[str, Copy]:
        """Returns a loaded copy of each, by its ref. The caller must hold no copy meanwhile.

        Otherwise two requests could each wait for the memory that the other holds.
        """
        wanted = {record.ref: record for record in records}
        if not wanted.keys() <= self._by_ref.keys():
            # Loads take turns at making room, so that small ones cannot starve a large one.
            async with self._queued(), self._turn:
                await self._start_loads(key, wanted)
        copies = {ref: self._by_ref[ref] for ref in wanted}
        for copy in copies.values():
            copy.last_used = monotonic()
            if copy.loading:
                # The load goes on if this request leaves, since its retry or another will want it.
                await asyncio.shield(copy.loading)
        return copies

    async def refresh(self) -> None:
        """Evicts the copies that have gone unused, or whose names any server has changed."""
        if not (copies := list(self._by_ref.values())):
            return
        oldest = monotonic() - self._settings.ttl_seconds
        gone = [x.record.ref for x in copies if x.last_used < oldest and not (x.users or x.loading)]
        await self._evict(gone + await asyncio.to_thread(self._stale, copies))

    async def note_change(self, id: str) -> None:
        """Does at once what `refresh` would soon, for a name that this server has changed."""
        if copies := [copy for ref, copy in self._by_ref.items() if ref.startswith(id)]:
            await self._evict(await asyncio.to_thread(self._stale, copies))

    @asynccontextmanager
    async def _queued(self) -> AsyncIterator[None]:
        try:
            async with asyncio.timeout(self._settings.queue_seconds):
                yield
        except TimeoutError:
            raise BusyError("other requests' named tensors have the device's memory") from None

    def _stale(self, copies: list[Copy]) -> list[str]:
        """Returns the refs that are no longer a name's. The others learn who may now read them.

        It empties the list, which would keep the memory of those that are evicted.
        """
        stale = []
        with self._comparing:
            newest = self._folder.changes.newest_first(1)
            for copy in copies:
                if copy.compared_at == newest:
                    continue
                if record := self._folder.current(copy.record):
                    copy.record, copy.compared_at = record, newest
                else:
                    stale.append(copy.record.ref)
        copies.clear()
        return stale

    async def _start_loads(self, key: int, wanted: dict[str, Record]) -> None:
        while absent := {ref: each for ref, each in wanted.items() if ref not in self._by_ref}:
            self.check_room(key, wanted.values())
            size = sum(each.type.nbytes for each in absent.values())
            if self.is_in_the_way(size, 0):
                await self.make_room([self._by_ref[x] for x in wanted.keys() - absent], size, 0)
                continue
            self.nbytes += size
            for ref, record in absent.items():
                copy = self._by_ref[ref] = Copy(record, record.type.nbytes)
                copy.loading = asyncio.create_task(self._load(key, ref, copy))
                # If every request has left, nothing else would look at the task's error.
                copy.loading.add_done_callback(lambda task: task.cancelled() or task.exception())

    async def _load(self, key: int, ref: str, copy: Copy) -> None:
        size, array, later = copy.nbytes, None, asyncio.get_running_loop().call_soon_threadsafe
        fitting = self._settings.max_host_bytes // 4 // PART_BYTES
        threads = max(1, min(MOST_THREADS, usable_cores(), fitting))
        host = min(size, threads * PART_BYTES)
        try:
            async with self._loaders[key]:
                with self._admission.enter_unchecked(key) as claim:
                    await claim.grow(Memory(host))
                    await claim.grow(Memory(host, size))
                    start = monotonic()
                    array = await asyncio.to_thread(self._device.resident, *copy.record.type)
                    weakref.finalize(array, later, self._release, size, size).atexit = False
                    self._admission.stored += size
                    claim.shrink(Memory(host))
                    await anyio.to_thread.run_sync(self._fill, array, copy.record, threads)
        except BaseException as error:
            if self._by_ref.get(ref) is copy:
                del self._by_ref[ref]
            if array is None:
                self._release(size, 0)
            if isinstance(error, DamagedTensorError):
                log.error("damaged tensor", extra={"id": copy.record.id})
            array = None
            drop_tracebacks(error)
            raise
        copy.array, copy.loading, copy.last_used = array, None, monotonic()
        log.info("loaded", extra={"bytes": size, "seconds": round(monotonic() - start, 3)})

    def _fill(self, array: Array, record: Record, threads: int) -> None:
        def upload(number: int, part: Bytes) -> None:
            self._device.copy(part, part_of(array, number))

        with disk_errors(), self._folder.contents(record) as contents:
            contents.read_all(threads, self._pool.take, upload)

    def _release(self, counted: int, stored: int) -> None:
        self.nbytes -= counted
        self._admission.stored -= stored
        self._admission.serve_queue()
        self._freed.set()

    def _excess(self, named: int, kept: int, claimed: int) -> int:
        """Returns by how much a limit would be passed, with `named` bytes of copies."""
        settings, stored = self._settings, self._store.nbytes + named
        return stored + max(kept - settings.max_store_bytes, claimed - settings.max_device_bytes)

    def _victims(self, used: Collection[Copy], kept: int, claimed: int) -> list[str]:
        """Idle copies go first. One that is in use gives its memory back when its requests end."""
        staying, victims = {*used, *self._by_ref.values()}, []
        excess = self._excess(sum(each.nbytes for each in staying), kept, claimed)
        for copy in sorted(
            staying.difference(used), key=lambda x: (bool(x.users or x.loading), x.last_used)
        ):
            if excess > 0:
                victims.append(copy.record.ref)
                excess -= copy.nbytes
        return victims

    async def _evict(self, refs: Iterable[str]) -> None:
        # Freeing device memory may wait for the GPU, so it is done on a thread.
        if evicted := [self._by_ref.pop(ref) for ref in refs if ref in self._by_ref]:
            await asyncio.to_thread(evicted.clear)
