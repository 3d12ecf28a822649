"""Turns flags and the environment into settings."""

import os
import re
from typing import Any

import click

from gradserve_service.config.flags import flags_for, from_flags
from gradserve_service.config.settings import Listening, Scaling, Settings

KEYS_VARIABLE = "GRADSERVE_API_KEYS"
OWNER_KEYS_VARIABLE = "GRADSERVE_OWNER_KEYS"
_OWNER = re.compile(r"[a-z0-9._@-]{1,64}")
CLUSTER_FLAGS = flags_for(Scaling, Listening, Settings, without=("uds", "tls_client_ca"))


def cluster_settings(given: dict[str, Any]) -> tuple[Settings, Listening, Scaling]:
    return read_settings(given), from_flags(Listening, given), from_flags(Scaling, given)


def read_settings(given: dict[str, Any]) -> Settings:
    owners, plain = _key_owners(), _listed(KEYS_VARIABLE)
    keys = (*plain, *(key for key in owners if key not in plain))
    read = {"api_keys": keys, "key_owners": tuple(owners.items())}
    # A cluster's replicas run in another working directory than this command.
    folder = given.get("data_dir") and os.path.abspath(os.path.expanduser(given["data_dir"]))
    return from_flags(Settings, given | read | {"data_dir": folder})


def _key_owners() -> dict[str, str]:
    """A plain key may hold any separator, so keys with owners need a variable of their own."""
    owners: dict[str, str] = {}
    for place, entry in enumerate(_listed(OWNER_KEYS_VARIABLE), 1):
        owner, _, key = map(str.strip, entry.partition("="))
        if not (key.strip("=") and _OWNER.fullmatch(owner)):
            form = "OWNER=KEY, where OWNER has up to 64 lowercase letters, digits and . _ @ -"
            raise click.ClickException(f"entry {place} of {OWNER_KEYS_VARIABLE} must be {form}")
        if owners.setdefault(key, owner) != owner:
            detail = f"gives one key to both {owners[key]} and {owner}"
            raise click.ClickException(f"{OWNER_KEYS_VARIABLE} {detail}")
    return owners


def _listed(variable: str) -> list[str]:
    """Reads keys from the environment. A flag would show them to the machine's other users."""
    text = os.environ.get(variable, "")
    entries = list(filter(None, map(str.strip, text.split(","))))
    if text and not entries:
        raise click.ClickException(f"{variable} is set, but holds no key")
    if not all(each.isascii() and each.isprintable() for each in entries):
        raise click.ClickException(f"{variable} must be printable ASCII keys, between commas")
    return entries
