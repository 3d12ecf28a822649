"""Says whose named tensors each API key may change."""

from hashlib import scrypt

from gradserve_service.config.settings import Settings

# All callers of a server without keys are this owner.
ANONYMOUS = "anonymous"


def owners_of(settings: Settings) -> list[str]:
    """Returns each key's owner, at the key's number. See `Keys.identify`."""
    given = dict(settings.key_owners)
    return [ANONYMOUS, *(given.get(key) or _fingerprint(key) for key in settings.api_keys)]


def _fingerprint(key: str) -> str:
    """Owners are written to disk. This hash is slow, so that guessing a key from one is too."""
    return "key-" + scrypt(key.encode(), salt=b"gradserve owner", n=2**14, r=8, p=1).hex()[:16]
