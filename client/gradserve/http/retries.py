"""Which failed calls are tried again, and when.

Any call may be: most change nothing on the server, and the rest carry an idempotency key.
"""

import ssl
from random import SystemRandom

import httpx

from gradserve_core.errors import GradserveError, InvalidArgumentError, TransportError, quote

FIRST_SECONDS = 0.25
LONGEST_SECONDS = 8.0
# A server that has never answered is more likely a wrong URL than one that is restarting.
MOST_BEFORE_FIRST_ANSWER = 3
_PASSING_STATUSES = (408, 429, 502, 503, 504)
_LASTING_FAULTS = (TimeoutError, httpx.TimeoutException, ssl.SSLCertVerificationError)

# It has no state, so forked workers do not all come back at the same moment.
_random = SystemRandom()


class Retries:
    def __init__(self, most: int) -> None:
        if type(most) is not int or most < 0:
            raise InvalidArgumentError(f"retries must be 0 or more, not {quote(most)}", "retries")
        self._most = most
        self.has_answered = False

    def pause(self, error: GradserveError, failures: int) -> float | None:
        """The seconds to wait before the next try, or None if there is to be none."""
        cause = error.__cause__
        is_lost = isinstance(cause, OSError | httpx.TransportError)
        # Ray's proxies answer 500, in their own words, for a replica that has died.
        is_proxys = isinstance(error, TransportError) and error.status == 500
        passes = is_proxys or error.status in _PASSING_STATUSES or (is_lost and not _lasts(cause))
        most = self._most if self.has_answered else min(self._most, MOST_BEFORE_FIRST_ANSWER)
        if not passes or failures > most:
            return None
        backoff = min(LONGEST_SECONDS, FIRST_SECONDS * 2.0 ** min(failures - 1, 16))
        return (error.retry_after or 0) + backoff * _random.uniform(0.5, 1)


def _lasts(fault: BaseException | None) -> bool:
    """httpx wraps the fault that tells."""
    if fault is None:
        return False
    wrapped = fault.__cause__ or (fault.args[0] if fault.args else None)
    return isinstance(fault, _LASTING_FAULTS) or (
        isinstance(wrapped, BaseException) and _lasts(wrapped)
    )
