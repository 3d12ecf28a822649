"""Packs options as plain msgpack, the form in which the server and in-process checks get them."""

from collections.abc import Mapping

import msgspec
import numpy as np

from gradserve_core.errors import InvalidArgumentError, quote

_UNPACKABLE = (TypeError, OverflowError, UnicodeError, RecursionError)


def _plain(value: object) -> object:
    if isinstance(value, np.generic | np.ndarray):
        return value.tolist()
    if isinstance(value, range | tuple):
        return list(value)
    raise TypeError


_encoder = msgspec.msgpack.Encoder(enc_hook=_plain)


def pack_option(name: str, value: object) -> bytes:
    try:
        return _encoder.encode(value)
    except _UNPACKABLE as error:
        raise InvalidArgumentError(f"{name} cannot be {quote(value)}", name) from error


def pack_options(options: Mapping[str, object]) -> bytes:
    try:
        return _encoder.encode(options)
    except _UNPACKABLE:
        for name, value in options.items():
            pack_option(name, value)
        raise
