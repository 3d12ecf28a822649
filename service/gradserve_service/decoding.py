"""Turns a request's body into an op's arguments. The op itself checks their values."""

import difflib
import re
from typing import Any

import msgspec
from msgspec import Raw

from gradserve_core.errors import InvalidArgumentError, MalformedBodyError, quote
from gradserve_kernels.job import Op
from gradserve_service.encodings import Encoding, Json
from gradserve_service.fields import (
    ABSENT,
    MOST_IN_PROCESS,
    TENSOR_LAYOUT,
    UNREADABLE,
    FieldReader,
    too_many_numbers,
)
from gradserve_service.parameters import parameters_of

_NULLS = (Raw(b"\xc0"), Raw(b"null"))


class RequestDecoder:
    """Fields are first only located, so that an error has a name and a size is known in time."""

    def __init__(self, op: Op, most_plain_bytes: int) -> None:
        self._op = op.name
        self._most_plain_bytes = most_plain_bytes
        self._parameters = parameters = parameters_of(op)
        self._tensors = {name for name, each in parameters.items() if each.is_tensor}
        self._required = {name for name, each in parameters.items() if each.required}
        fields = [(name, Raw, ABSENT) for name in parameters]
        self._envelope = msgspec.defstruct(op.name, fields, forbid_unknown_fields=True)

    def decode(self, body: memoryview, encoding: Encoding) -> dict[str, Any]:
        if encoding.has_more_plain_bytes(body, self._most_plain_bytes + MOST_IN_PROCESS):
            raise too_many_numbers(self._most_plain_bytes)
        reader = FieldReader(encoding, self._most_plain_bytes)
        options, tensors = {}, {}
        for name, raw in self._locate(body, encoding).items():
            is_given = len(raw) and raw not in _NULLS
            if not is_given and name in self._required:
                raise InvalidArgumentError(f"{name} is required", name)
            if is_given and name in self._tensors:
                tensors[name] = raw
            elif len(raw):
                options[name] = reader.option(name, raw)
        return options | reader.tensors(tensors)

    def _locate(self, body: memoryview, encoding: Encoding) -> dict[str, Raw]:
        try:
            return msgspec.structs.asdict(encoding.decode(body, self._envelope))
        except UNREADABLE as error:
            if unknown := re.fullmatch(r"Object contains unknown field `(.*)`", str(error), re.S):
                raise self._unknown(unknown[1][:80]) from error
            cause = "it nests too deeply" if isinstance(error, RecursionError) else error
            detail = f"the body must be one {encoding.name} map of arguments: {cause}"
            if isinstance(error, msgspec.ValidationError):
                detail += f"; {TENSOR_LAYOUT}"
            elif isinstance(encoding, Json) and re.search(rb"NaN(?!\")|Infinity(?!\")", body):
                detail += '; write non-finite numbers in quotes: "NaN", "Infinity", "-Infinity"'
            raise MalformedBodyError(detail) from error

    def _unknown(self, name: str) -> InvalidArgumentError:
        close = difflib.get_close_matches(name, self._parameters, 1, 0.8)
        hint = f"did you mean {close[0]}?" if close else f"it takes {', '.join(self._parameters)}"
        return InvalidArgumentError(f"{self._op} has no argument {quote(name)}; {hint}", name)
