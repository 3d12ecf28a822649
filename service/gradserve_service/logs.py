"""One JSON object a line on stderr. JSON keeps a caller's text from forging a line."""

import logging

from pythonjsonlogger.json import JsonFormatter

log = logging.getLogger("gradserve")


def log_as_json(level: str) -> None:
    handler = logging.StreamHandler()
    handler.setFormatter(
        JsonFormatter(
            ["levelname", "message"],
            timestamp="time",
            rename_fields={"levelname": "level"},
            reserved_attrs=[*vars(logging.makeLogRecord({})), "message", "color_message"],
        )
    )
    # Other libraries' debug lines, Numba's above all, would bury the service's.
    logging.basicConfig(level=logging.WARNING, handlers=[handler])
    for name in ("gradserve", "uvicorn"):
        logging.getLogger(name).setLevel(level.upper())
    logging.captureWarnings(True)
