"""Shows a progress bar: for one call's upload and then its download, or for a tensor's parts."""

import threading

from gradserve.http.calls import Call, Parts
from gradserve_core.parts import part_size

# Transfers shorter than this show nothing.
DELAY_SECONDS = 0.5


class Progress:
    """Threads may share one. Without a title it shows nothing."""

    def __init__(self, title: str = "", size: int = 0) -> None:
        self._bar, self._lock = None, threading.Lock()
        if title:
            from tqdm.auto import tqdm

            self._bar = tqdm(
                desc=title, total=size, unit="B", unit_scale=True, delay=DELAY_SECONDS, leave=False
            )

    @staticmethod
    def of_call(call: Call) -> "Progress":
        if call.is_part or not (call.body or call.pick):
            return UNSHOWN
        return Progress(call.path, call.body.size if call.body else 0)

    @staticmethod
    def of_parts(parts: Parts) -> "Progress":
        return Progress(parts.title, sum(part_size(parts.nbytes, n) for n in parts.numbers))

    def expect(self, count: int) -> None:
        if self._bar is not None:
            self._bar.total = self._bar.n + count

    def moved(self, count: int) -> None:
        if self._bar is not None:
            with self._lock:
                self._bar.update(count)

    def close(self) -> None:
        if self._bar is not None:
            self._bar.close()


UNSHOWN = Progress()
