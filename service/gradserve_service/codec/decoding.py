"""Sorts a request's body into a function's arguments. The function itself checks their values."""

import difflib
import re
from collections.abc import Callable
from typing import Any

import msgspec
from msgspec import Raw

from gradserve_compiler.long_programs import SentSteps
from gradserve_core.errors import InvalidArgumentError, MalformedBodyError, quote
from gradserve_service.codec.encodings import Encoding, Json
from gradserve_service.codec.fields import ABSENT, TENSOR_LAYOUT, UNREADABLE, FieldReader
from gradserve_service.codec.parameters import parameters_of

_NULLS = (Raw(b"\xc0"), Raw(b"null"))


class RequestDecoder:
    """Decodes the body of one route, whose arguments are those of the function `check`.

    Fields are at first only located, so that an error can name its field, and so that a field's
    size is known before it is decoded. Steps are left for the planner, which may know them.
    """

    def __init__(self, title: str, check: Callable[..., object], keep: bool = True) -> None:
        self._title = title
        self._parameters = parameters = parameters_of(check, keep)
        self._tensors = {name for name, each in parameters.items() if each.holds_tensors}
        self._required = {name for name, each in parameters.items() if each.required}
        self._has_program = "inputs" in parameters
        fields = [(name, Raw, ABSENT) for name in parameters]
        self._envelope = msgspec.defstruct("Arguments", fields, forbid_unknown_fields=True)

    def decode(
        self, body: memoryview, reader: FieldReader
    ) -> tuple[dict[str, Any], dict[str, Raw]]:
        """Returns the decoded options, and the tensors in their raw form."""
        options, tensors = {}, {}
        for name, raw in self._locate(body, reader.encoding).items():
            is_given = len(raw) and raw not in _NULLS
            if not is_given and name in self._required:
                raise InvalidArgumentError(f"{name} is required", name)
            if is_given and name in self._tensors:
                tensors[name] = raw
            elif name == "steps" and self._has_program:
                options[name] = SentSteps(memoryview(raw), isinstance(reader.encoding, Json))
            elif len(raw):
                options[name] = reader.option(name, raw)
        return options, tensors

    def _locate(self, body: memoryview, encoding: Encoding) -> dict[str, Raw]:
        try:
            return msgspec.structs.asdict(
                decode_shallow(body, encoding, self._envelope, "map of arguments")
            )
        except MalformedBodyError as error:
            cause = str(error.__cause__)
            if unknown := re.fullmatch(r"Object contains unknown field `(.*)`", cause, re.S):
                raise self._unknown(unknown[1][:80]) from error
            raise

    def _unknown(self, name: str) -> InvalidArgumentError:
        close = difflib.get_close_matches(name, self._parameters, 1, 0.8)
        hint = f"did you mean {close[0]}?" if close else f"it takes {', '.join(self._parameters)}"
        return InvalidArgumentError(f"{self._title} has no argument {quote(name)}; {hint}", name)


def decode_shallow(body: memoryview, encoding: Encoding, kind: Any, what: str) -> Any:
    """Decodes a body as `kind`, a type that leaves its values raw. Errors call it `what`."""
    try:
        return encoding.decode(body, kind)
    except UNREADABLE as error:
        cause = "it nests too deeply" if isinstance(error, RecursionError) else error
        detail = f"the body must be one {encoding.name} {what}: {cause}"
        if isinstance(error, msgspec.ValidationError):
            detail += f"; {TENSOR_LAYOUT}"
        elif isinstance(encoding, Json) and re.search(rb'NaN(?!")|Infinity(?!")', body):
            detail += '; write non-finite numbers in quotes: "NaN", "Infinity", "-Infinity"'
        raise MalformedBodyError(detail) from error
