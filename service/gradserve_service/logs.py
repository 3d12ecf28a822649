"""Logs one JSON object per line to stderr. JSON keeps a caller's text from forging a line."""

import json
import logging
import os
import threading
import time
from collections.abc import Mapping
from contextlib import suppress
from datetime import UTC, datetime

import msgspec
from pythonjsonlogger.json import JsonFormatter

log = logging.getLogger("gradserve")

STDERR = 2
MOST_WAITING_BYTES = 1 << 20
# The writer gathers lines for this long, since waking it for each would slow small calls.
GATHER_SECONDS = 0.01
FLUSH_SECONDS = 0.5


class _DroppingHandler(logging.Handler):
    """Writes on a thread of its own. If nothing reads stderr, lines are dropped and counted."""

    def __init__(self) -> None:
        super().__init__()
        self.dropped = 0
        # A line stays here until it has been written.
        self._waiting = bytearray()
        self._changed = threading.Condition()

    def emit(self, record: logging.LogRecord) -> None:
        try:
            line = f"{self.format(record)}\n".encode()
        except Exception:
            self.handleError(record)
        else:
            self.add(line)

    def add(self, line: bytes) -> None:
        with self._changed:
            if len(self._waiting) > MOST_WAITING_BYTES:
                self.dropped += 1
            else:
                self._waiting += line
                if len(self._waiting) == len(line):
                    self._changed.notify_all()

    def flush(self) -> None:
        with self._changed:
            self._changed.wait_for(lambda: not self._waiting, FLUSH_SECONDS)

    def write_for_ever(self) -> None:
        reported = 0
        while True:
            with self._changed:
                self._changed.wait_for(lambda: self._waiting)
                lines = bytes(self._waiting)
            lost = self._write(lines)
            with self._changed:
                self.dropped += lost
                del self._waiting[: len(lines)]
                self._changed.notify_all()
                can_report = not lost and len(self._waiting) <= MOST_WAITING_BYTES
            if can_report and (count := self.dropped - reported):
                reported += count
                log.warning("log lines were dropped", extra={"lines": count})
            time.sleep(GATHER_SECONDS)

    def _write(self, lines: bytes) -> int:
        """Returns how many lines could not be written, as with a closed pipe or a full disk."""
        with suppress(OSError):
            while lines:
                lines = lines[os.write(STDERR, lines) :]
        return lines.count(b"\n")


_handler = _DroppingHandler()


def log_as_json(level: str) -> None:
    _handler.setFormatter(
        JsonFormatter(
            ["levelname", "message"],
            timestamp="time",
            rename_fields={"levelname": "level"},
            reserved_attrs=[*vars(logging.makeLogRecord({})), "message", "color_message"],
        )
    )
    threading.Thread(target=_handler.write_for_ever, name="gradserve-log", daemon=True).start()
    # Other libraries' debug lines, Numba's above all, would bury the service's.
    logging.basicConfig(level=logging.WARNING, handlers=[_handler])
    for name in ("gradserve", "uvicorn"):
        logging.getLogger(name).setLevel(level.upper())
    logging.captureWarnings(True)


def log_request(level: int, details: Mapping[str, object]) -> None:
    """Writes the line that `log` would. Its record and formatter take a tenth of a small call."""
    fields = {"level": logging.getLevelName(level), "message": "request", **details}
    fields["time"] = datetime.now(UTC).isoformat()
    # msgspec is the quicker, but it leaves unescaped what some readers take for the end of a line.
    line = msgspec.json.encode(fields)
    _handler.add((line if line.isascii() else json.dumps(fields).encode()) + b"\n")


def flush_log() -> None:
    """Gives waiting lines a moment to be written, before an exit that runs no handlers."""
    _handler.flush()


def dropped_log_lines() -> int:
    return _handler.dropped
