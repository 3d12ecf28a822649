"""Turns flags and the environment into settings."""

import os
from typing import Any

import click

from gradserve_service.config.flags import flags_for, from_flags
from gradserve_service.config.settings import Listening, Scaling, Settings

KEYS_VARIABLE = "GRADSERVE_API_KEYS"
CLUSTER_FLAGS = flags_for(Scaling, Listening, Settings, without=("uds", "tls_client_ca"))


def cluster_settings(given: dict[str, Any]) -> tuple[Settings, Listening, Scaling]:
    return read_settings(given), from_flags(Listening, given), from_flags(Scaling, given)


def read_settings(given: dict[str, Any]) -> Settings:
    return from_flags(Settings, given | {"api_keys": _api_keys()})


def _api_keys() -> tuple[str, ...]:
    """Reads the keys from the environment. A flag would show them to the machine's other users."""
    text = os.environ.get(KEYS_VARIABLE, "")
    keys = tuple(filter(None, map(str.strip, text.split(","))))
    if text and not keys:
        raise click.ClickException(f"{KEYS_VARIABLE} is set, but holds no key")
    if not all(key.isascii() and key.isprintable() for key in keys):
        raise click.ClickException(f"{KEYS_VARIABLE} must be printable ASCII keys, between commas")
    return keys
