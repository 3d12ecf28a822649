"""The client of a gradserve server."""

from gradserve.clients import AsyncClient, Client
from gradserve.handles import Handle
from gradserve_core.errors import (
    BusyError,
    DeadlineExceededError,
    DeviceLostError,
    DrainingError,
    GradserveError,
    InvalidArgumentError,
    MalformedBodyError,
    StalledError,
    StoreFullError,
    TooLargeError,
    TraceError,
    TransportError,
    UnauthorizedError,
    UnknownOpError,
    UnknownRefError,
    UnsupportedMediaTypeError,
)

__all__ = [
    "AsyncClient",
    "BusyError",
    "Client",
    "DeadlineExceededError",
    "DeviceLostError",
    "DrainingError",
    "GradserveError",
    "Handle",
    "InvalidArgumentError",
    "MalformedBodyError",
    "StalledError",
    "StoreFullError",
    "TooLargeError",
    "TraceError",
    "TransportError",
    "UnauthorizedError",
    "UnknownOpError",
    "UnknownRefError",
    "UnsupportedMediaTypeError",
]
