"""Turns a field's raw value into Python objects or an array. Long lists go to another process."""

import signal
from typing import Any

import anyio
import anyio.from_thread
import anyio.to_process
import msgspec
from msgspec import Raw
from numpy.typing import NDArray

from gradserve_core.dtypes import DType
from gradserve_core.errors import InvalidArgumentError, quote
from gradserve_core.operands import NON_FINITE, from_numbers
from gradserve_service.encodings import Encoding

TENSOR_LAYOUT = 'a tensor is {"dtype": "float32", "shape": [2, 3], "data": bytes or numbers}'
UNREADABLE = (msgspec.DecodeError, UnicodeError, RecursionError, TypeError)
# Decoding more than this at once would hold the GIL, and so every request, for too long.
MOST_IN_PROCESS = 256 * 1024


def read_numbers(encoding: Encoding, field: str, raw: Raw, dtype: DType) -> NDArray[Any]:
    if len(raw) <= MOST_IN_PROCESS:
        return _read_numbers(encoding, field, raw, dtype)
    # A body with this much in it is decoded on one of AnyIO's threads.
    return anyio.from_thread.run(_read_in_helper, encoding, field, bytes(raw), dtype)


async def _read_in_helper(*arguments: Any) -> NDArray[Any]:
    # One at a time, since no claim counts the Python objects that the numbers first become.
    anyio.to_process.current_default_process_limiter().total_tokens = 1
    try:
        return await anyio.to_process.run_sync(_as_helper, *arguments)
    except anyio.BrokenWorkerProcess as error:
        raise MemoryError("the process that reads number lists was ended") from error


def _as_helper(*arguments: Any) -> NDArray[Any]:
    # A supervisor may signal the whole group. This process ends when the server's pipe closes.
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, signal.SIG_IGN)
    return _read_numbers(*arguments)


def _read_numbers(encoding: Encoding, field: str, raw: Raw | bytes, dtype: DType) -> NDArray[Any]:
    numbers = decode_field(encoding, field, raw, Any)
    if isinstance(numbers, str) and numbers not in NON_FINITE:
        raise InvalidArgumentError(f"{field} is text, {quote(numbers)}; {TENSOR_LAYOUT}", field)
    return from_numbers(field, numbers, dtype)


def decode_field(
    encoding: Encoding, field: str, raw: Raw | bytes, kind: Any, part: str = ""
) -> Any:
    try:
        return encoding.decode(raw, kind)
    except UNREADABLE as error:
        detail = f"{field}{part} cannot be read: {str(error)[:120]}"
        hint = "" if kind is Any else f"; {TENSOR_LAYOUT}"
        raise InvalidArgumentError(detail + hint, field) from error
