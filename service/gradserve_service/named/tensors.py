"""Puts together the parts that keep named tensors, and does their upkeep."""

import asyncio
import os
import shutil
from contextlib import suppress
from pathlib import Path

from gradserve_kernels.runtime.buffers import BufferPool
from gradserve_kernels.runtime.device import Device
from gradserve_service.config.settings import Settings
from gradserve_service.execution.admission import Admission
from gradserve_service.logs import log
from gradserve_service.named.copies import Copies
from gradserve_service.named.folder import DataFolder
from gradserve_service.named.owners import owners_of
from gradserve_service.named.uploads import Uploads
from gradserve_service.store.tensors import Store


class NamedTensors:
    def __init__(
        self,
        settings: Settings,
        device: Device,
        pool: BufferPool,
        admission: Admission,
        store: Store,
    ) -> None:
        # Each key's owner is at the key's number.
        self.owners = owners_of(settings)
        self.folder = DataFolder(
            data_path(settings), len(set(self.owners[1:])) <= 1, settings.queue_seconds
        )
        self.uploads = Uploads(settings, self.folder)
        self.copies = Copies(settings, self.folder, device, pool, admission, store)
        details = {"folder": str(self.folder.path), "owners": self.owners[1:] or self.owners}
        try:
            self.uploads.start()
            log.info("keeping named tensors", extra=details)
        except OSError as error:
            # All else works without the folder, so this does not stop the server.
            log.warning("cannot write to --data-dir", extra=details | {"cause": str(error)})

    async def maintain(self) -> None:
        # A disk that fails is reported to the requests that need it.
        with suppress(OSError):
            await self.copies.refresh()
        with suppress(OSError):
            await asyncio.to_thread(self.uploads.expire)


def data_path(settings: Settings) -> Path:
    home = os.environ.get("XDG_DATA_HOME") or os.path.expanduser("~/.local/share")
    return Path(settings.data_dir or Path(home, "gradserve")).absolute()


def disk_bytes(settings: Settings) -> int:
    """Returns the size of the file system that has the data folder, or will have it."""
    path = data_path(settings)
    return shutil.disk_usage(next(filter(os.path.exists, [path, *path.parents]))).total
