"""What an operator can set."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Limits:
    """In bytes."""

    max_request_bytes: int = 2 * 2**30
    max_reply_bytes: int = 2 * 2**30
    max_json_bytes: int = 16 * 2**20
    max_pool_bytes: int = 4 * 2**30
