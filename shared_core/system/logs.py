"""The log of `laya_plugins`. It belongs to the host's logging, unless a setting asks otherwise."""

import datetime
import json
import logging

from shared_core.api.errors import printable
from shared_core.api.settings import Settings

log = logging.getLogger("laya_plugins")


class TextFormatter(logging.Formatter):
    """Escapes control characters, so that text from a file cannot control the terminal."""

    def __init__(self) -> None:
        super().__init__("%(levelname)s: %(message)s")

    def format(self, record: logging.LogRecord) -> str:
        return printable(super().format(record))


class JsonFormatter(logging.Formatter):
    """Writes one object a line, with any `extra={"fields": {...}}` of the record."""

    def format(self, record: logging.LogRecord) -> str:
        time = datetime.datetime.fromtimestamp(record.created, datetime.UTC)
        line = {
            "time": time.isoformat(timespec="milliseconds"),
            "level": record.levelname,
            "logger": record.name,
            "message": record.getMessage(),
            **getattr(record, "fields", {}),
        }
        if record.exc_info:
            line["exception"] = self.formatException(record.exc_info)
        return json.dumps(line)


_handler = logging.StreamHandler()


def apply_log_settings(settings: Settings) -> None:
    """If `log_level` or `log_json` is set, send our own log to stderr. No other logger changes."""
    if settings.log_level or settings.log_json:
        _handler.setFormatter(JsonFormatter() if settings.log_json else TextFormatter())
        log.addHandler(_handler)
        log.setLevel((settings.log_level or "warning").upper())
        log.propagate = False
