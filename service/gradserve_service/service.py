"""Builds the parts of a running service, and does their periodic upkeep."""

import asyncio
from dataclasses import replace
from time import monotonic

import numpy as np
from threadpoolctl import ThreadpoolController

from gradserve_compiler import running
from gradserve_compiler.disk_cache import DiskCache
from gradserve_core.dtypes import DTYPES, MASK, NAMES, SPELLINGS, DType
from gradserve_core.errors import DeviceLostError, quote
from gradserve_kernels.devices import open_device
from gradserve_kernels.runtime.buffers import BufferPool
from gradserve_kernels.runtime.compiling import kernels_ready
from gradserve_kernels.runtime.device import Device, DeviceUnavailableError
from gradserve_kernels.runtime.job import implementation
from gradserve_kernels.runtime.machine import usable_cores, usable_memory
from gradserve_kernels.scan.backward import cumprod
from gradserve_kernels.warming import import_kernels, warm
from gradserve_service.config.settings import Settings, StartError
from gradserve_service.execution.admission import Admission, Memory
from gradserve_service.execution.executor import Executor
from gradserve_service.http.descriptors import DescriptorReserve
from gradserve_service.lifecycle import Lifecycle
from gradserve_service.logs import log
from gradserve_service.named.tensors import NamedTensors, disk_bytes
from gradserve_service.store.programs import Programs
from gradserve_service.store.receipts import Receipts
from gradserve_service.store.tensors import Store

UPKEEP_SECONDS = 1
# This is the GIL's switch interval. The event loop waits that long each time it wants the GIL back,
# so Python's default of 5 ms would add up in the answer to a probe.
SWITCH_SECONDS = 0.0005
# A cache is emptied once it holds this many times the recent peak of claimed memory.
MOST_CACHED = 4


class Service:
    def __init__(self, settings: Settings, sharers: int = 1) -> None:
        """`sharers` is the number of services that share this machine's memory."""
        self._warm_dtypes = _dtypes(settings.warm)
        self.device = device = _working_device(settings.device)
        self.settings = settings = _with_budgets(settings, device, sharers)
        device.limit_memory(settings.max_device_bytes)
        self.pool = BufferPool(device.host_memory, settings.max_host_bytes)
        self.admission, self.executor = Admission(settings), Executor(settings, device.workers)
        self.store, self.lifecycle = Store(settings, self.admission), Lifecycle()
        self.receipts, self.descriptors = Receipts(settings.ttl_seconds), DescriptorReserve()
        self.programs = Programs(settings, self.store)
        self.named = NamedTensors(settings, device, self.pool, self.admission, self.store)
        self.disk_cache = DiskCache(
            settings.cache_dir, settings.max_cache_bytes, settings.key_count
        )
        _limit_blas_threads()
        self._last_trim = monotonic()
        log.info(f"Computing on {device.name} ({device.description})", extra=settings.limits)

    async def maintain(self) -> None:
        """Warms up, and then keeps expiring tensors, checking the device and trimming caches."""
        try:
            if not self.lifecycle.is_warm:
                await asyncio.to_thread(self.warm_up)
            while True:
                await asyncio.sleep(min(UPKEEP_SECONDS, self.settings.trim_seconds))
                self.descriptors.has_room()
                self.receipts.expire()
                await asyncio.to_thread(self.store.expire)
                await asyncio.to_thread(self.programs.expire)
                await self.named.maintain()
                if not self.admission.in_flight:
                    await asyncio.to_thread(self.device.check)
                if monotonic() - self._last_trim >= self.settings.trim_seconds:
                    await asyncio.to_thread(self._trim, self.admission.take_peak())
        except DeviceLostError as error:
            self.lifecycle.lose_device(error.detail)

    def warm_up(self) -> None:
        start = monotonic()
        try:
            warm(self.device, self._warm_dtypes)
        except DeviceLostError:
            raise
        except Exception:
            log.exception("warming up failed; kernels will compile on first use")
        self.lifecycle.is_warm = True
        details = {"kernels": kernels_ready(), "seconds": round(monotonic() - start, 2)}
        log.info("ready", extra=details)

    def _trim(self, peak: Memory) -> None:
        self._last_trim = monotonic()
        if self.pool.held > MOST_CACHED * peak.host:
            self.pool.trim()
        if self.device.held_memory() > MOST_CACHED * peak.device:
            self.device.trim_memory()


def _dtypes(text: str) -> list[DType]:
    names = [name.strip() for name in text.split(",") if name.strip() not in ("", "none")]
    if unknown := [name for name in names if SPELLINGS.get(name, MASK) not in DTYPES]:
        choices = ", ".join(NAMES[dtype] for dtype in DTYPES)
        raise StartError(f"--warm has {quote(unknown[0])}; it takes none, or any of {choices}")
    return [SPELLINGS[name] for name in names]


def _working_device(name: str) -> Device:
    """Opens the device, and runs one small job to prove that it works."""
    try:
        device = open_device(name)
    except DeviceUnavailableError as error:
        raise StartError(f"cannot use that device: {error}") from error
    try:
        import_kernels(device)
        implementation(running.__name__, device.backend)
        device.run_from_host(cumprod(np.ones(1), np.ones(1), axis=0), {"x_grad": np.empty(1)})
    except (RuntimeError, OSError, MemoryError) as error:
        raise StartError(f"{device.name} cannot run a kernel: {error}") from error
    return device


def _with_budgets(settings: Settings, device: Device, sharers: int) -> Settings:
    """Returns the settings with each size that was left at 0 set from the machine."""
    quarter, free = usable_memory() // 4 // sharers, device.free_memory()
    computing = settings.max_device_bytes or (free * 4 // 5 if free else quarter)
    stored = settings.max_store_bytes or computing // 2
    if stored > computing:
        raise StartError(f"--max-store-bytes is more than --max-device-bytes, {computing:,}")
    disk = disk_bytes(settings) // 2
    return replace(
        settings,
        max_host_bytes=settings.max_host_bytes or quarter,
        max_device_bytes=computing,
        max_store_bytes=stored,
        max_key_bytes=settings.max_key_bytes or stored // settings.key_count,
        max_key_disk_bytes=settings.max_key_disk_bytes or disk // settings.key_count,
    )


def _limit_blas_threads() -> None:
    """Caps BLAS's threads, since it starts one per visible core even under a smaller CPU quota."""
    for library in ThreadpoolController().select(user_api="blas").lib_controllers:
        library.set_num_threads(min(library.num_threads, usable_cores()))
