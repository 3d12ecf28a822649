"""Whether the service takes work: it warms up, serves, and then drains or loses its device."""

from gradserve_core.errors import BusyError, DeviceLostError, DrainingError
from gradserve_service.logs import log


class Lifecycle:
    def __init__(self) -> None:
        self.is_warm = self.is_draining = False
        # Why the device can no longer be trusted.
        self.fault: str | None = None

    @property
    def is_ready(self) -> bool:
        return self.is_warm and not (self.is_draining or self.fault)

    def lose_device(self, why: str) -> None:
        if self.fault is None:
            self.fault = why
            log.critical("device lost", extra={"cause": why})

    def check_device(self) -> None:
        if self.fault:
            raise DeviceLostError(self.fault)

    def check_open(self) -> None:
        """Work is taken while warming up too; it only waits for its own kernels."""
        self.check_device()
        if self.is_draining:
            raise DrainingError("the server is shutting down")

    def check_ready(self) -> None:
        self.check_open()
        if not self.is_warm:
            raise BusyError("the server is still compiling its kernels")
