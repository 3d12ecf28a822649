"""Checks API keys, and says which paths need none."""

import hmac
from collections.abc import Iterable
from hashlib import sha256

from gradserve_core.errors import UnauthorizedError

DOCS_ASSETS = "/docs-assets"
_OPEN_PATHS = {"/health/live", "/health/ready", "/openapi.json", "/docs"}


def is_open(path: str) -> bool:
    return path in _OPEN_PATHS or path.startswith(f"{DOCS_ASSETS}/")


class Keys:
    def __init__(self, keys: Iterable[str]) -> None:
        # Digests all have one length, so comparing them does not even leak a key's length.
        self._digests = [sha256(key.encode()).digest() for key in keys]

    def identify(self, authorization: str | None) -> int:
        """Returns the key's position in the list, from 1, or 0 if the server has no keys."""
        if not self._digests:
            return 0
        scheme, _, key = (authorization or "").partition(" ")
        if scheme.lower() != "bearer":
            raise UnauthorizedError("this server needs a key, as in `Authorization: Bearer KEY`")
        given = sha256(key.strip().encode()).digest()
        matches = [hmac.compare_digest(given, digest) for digest in self._digests]
        if not any(matches):
            raise UnauthorizedError("the API key is not one of this server's")
        return matches.index(True) + 1
