"""Shows a progress bar for one call: first its upload, and then its download."""

from gradserve.http.calls import Call

# Calls shorter than this show nothing.
DELAY_SECONDS = 0.5


class Progress:
    def __init__(self, call: Call | None) -> None:
        self._bar = None
        if call and call.body:
            from tqdm.auto import tqdm

            size = call.body.size
            self._bar = tqdm(
                desc=call.path,
                total=size,
                unit="B",
                unit_scale=True,
                delay=DELAY_SECONDS,
                leave=False,
            )

    def expect(self, count: int) -> None:
        if self._bar is not None:
            self._bar.total = self._bar.n + count

    def moved(self, count: int) -> None:
        if self._bar is not None:
            self._bar.update(count)

    def close(self) -> None:
        if self._bar is not None:
            self._bar.close()


UNSHOWN = Progress(None)
