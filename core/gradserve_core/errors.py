"""The client, the service and the in-process kernels all raise these exceptions."""


class GradserveError(Exception):
    """Base of every error that gradserve raises.

    `code` is the protocol's stable name for the fault and `status` its HTTP status. `field` names
    the argument at fault, where there is one. `request_id` finds the call in a server's log, and
    `retry_after` is the seconds that the server asked for before another try.
    """

    code: str = "internal_error"
    status: int | None = 500
    retry_after: int | None = None

    def __init__(
        self, detail: str, field: str | None = None, request_id: str | None = None
    ) -> None:
        super().__init__(detail)
        self.detail = detail
        self.field = field
        self.request_id = request_id


class TransportError(GradserveError):
    """No answer came, or the one that came was not gradserve's."""

    code = "transport_error"
    status: int | None = None


class TraceError(GradserveError, TypeError):
    """A traced function does something that a graph cannot."""

    code = "untraceable"
    status: int | None = None


class MalformedBodyError(GradserveError):
    """The body is not a msgpack or JSON map, or is cut short."""

    code, status = "malformed_body", 400


class UnauthorizedError(GradserveError):
    """The API key is missing or wrong."""

    code, status = "unauthorized", 401


class NotOwnerError(GradserveError):
    """The named tensor is another owner's, who alone may replace or delete it."""

    code, status = "not_owner", 403


class UnknownOpError(GradserveError):
    """The server has no such op."""

    code, status = "unknown_op", 404


class UnknownRefError(GradserveError):
    """The server does not hold that tensor. Put it again, or get its name again."""

    code, status = "unknown_ref", 404


class UnknownProgramError(GradserveError):
    """The server does not hold that prepared program. Prepare it again."""

    code, status = "unknown_program", 404


class StalledError(GradserveError):
    """The request's body stopped arriving."""

    code, status = "stalled", 408


class TooLargeError(GradserveError):
    """The request, its reply or the memory it needs is past a limit."""

    code, status = "too_large", 413


class UnsupportedMediaTypeError(GradserveError):
    """The body is declared as neither msgpack nor JSON."""

    code, status = "unsupported_media_type", 415


class InvalidArgumentError(GradserveError, ValueError):
    """An argument is wrong; `field` names it."""

    code, status = "invalid_argument", 422


class DeadlineExceededError(GradserveError):
    """The job was stopped at the server's deadline, or plainly could not have met it."""

    # The status is not 504, since gateways and clients would retry a job that can only fail again.
    code, status = "deadline_exceeded", 422


class DamagedTensorError(GradserveError):
    """A named tensor's files have changed on the server's disk. Put it again."""

    code, status = "damaged_tensor", 500


class BusyError(GradserveError):
    """The server lacks room for the request just now."""

    code, status = "busy", 503


class DrainingError(GradserveError):
    """The server is shutting down."""

    code, status = "draining", 503


class DeviceLostError(GradserveError):
    """The server's GPU has failed."""

    code, status = "device_lost", 503


class StoreFullError(GradserveError):
    """The server has no room for the tensor, on its device or on its disk."""

    code, status = "store_full", 507


def quote(value: object) -> str:
    """Formats a caller's value for an error message: escaped, and cut short if it is long."""
    text = repr(value[:80] if isinstance(value, str | list | tuple) else value)
    return text if len(text) <= 80 else text[:77] + "..."
