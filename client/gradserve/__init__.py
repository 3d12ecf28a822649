"""The client of a gradserve server."""

from gradserve.clients import AsyncClient, Client
from gradserve_core.errors import (
    BusyError,
    DeviceLostError,
    DrainingError,
    GradserveError,
    InvalidArgumentError,
    MalformedBodyError,
    StalledError,
    StoreFullError,
    TooLargeError,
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
    "DeviceLostError",
    "DrainingError",
    "GradserveError",
    "InvalidArgumentError",
    "MalformedBodyError",
    "StalledError",
    "StoreFullError",
    "TooLargeError",
    "TransportError",
    "UnauthorizedError",
    "UnknownOpError",
    "UnknownRefError",
    "UnsupportedMediaTypeError",
]
