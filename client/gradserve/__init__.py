"""The client of a gradserve server."""

from gradserve.clients import AsyncClient, Client
from gradserve.handles import Handle
from gradserve.transformations import grad, hessian, hvp, jacobian, jvp, value_and_grad, vjp, vmap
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
    "grad",
    "hessian",
    "hvp",
    "jacobian",
    "jvp",
    "value_and_grad",
    "vjp",
    "vmap",
]
