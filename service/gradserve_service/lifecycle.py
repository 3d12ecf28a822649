"""The service's state: it warms up, serves, and then drains or loses its device."""

from gradserve_core.errors import BusyError, DeviceLostError, DrainingError
from gradserve_service.logs import log


class Lifecycle:
    def __init__(self) -> None:
        self.is_warm = self.is_draining = False
        # This says why the device can no longer be trusted. It is None while the device works.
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
        """Raises if the service is draining or has lost its device.

        Requests are accepted during the warm-up too. Each waits only for the kernels that it needs.
        """
        self.check_device()
        if self.is_draining:
            raise DrainingError("the server is shutting down")

    def check_ready(self) -> None:
        self.check_open()
        if not self.is_warm:
            raise BusyError("the server is still compiling its kernels")
