"""Changes a name in a data folder, and is killed just before its nth use of the file system.

It reads lines of `FOLDER ACTION N`, and answers each with whether the change ran to its end.
"""

import os
import signal
import sys
from itertools import count
from pathlib import Path

import numpy as np

from gradserve_core.dtypes import TensorType
from gradserve_service.config.settings import Settings
from gradserve_service.named.folder import DataFolder
from gradserve_service.named.records import Record
from gradserve_service.named.uploads import Uploads
from stored_tensors import checksums_of

SETTINGS = Settings(max_key_disk_bytes=2**20)


def act(path, action, kill_at):
    folder = DataFolder(Path(path), has_one_owner=True, queue_seconds=0)
    uploads, uses = Uploads(SETTINGS, folder), count(1)

    def count_use(event, arguments):
        if (event == "open" or event.startswith(("os.", "fcntl."))) and next(uses) == kill_at:
            os.kill(os.getpid(), signal.SIGKILL)

    sys.addaudithook(count_use)
    if action == "start":
        uploads.start()
    elif action == "delete":
        folder.delete("ann", "x")
    else:
        array = np.full(1000, float(action))
        checksums = f"{checksums_of(array)[0]}\n".encode()
        record = Record.of("x", "ann", False, TensorType(array.shape, array.dtype), checksums)
        while uploads.put(record, checksums):
            uploads.write_part("ann", record.ref, 0, memoryview(array.tobytes()))


for line in sys.stdin:
    path, action, kill_at = line.split()
    if not (child := os.fork()):
        act(path, action, int(kill_at))
        os._exit(0)
    print(os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]), flush=True)
