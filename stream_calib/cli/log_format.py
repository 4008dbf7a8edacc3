"""Sends the log to standard error, as lines for people or as JSON."""

import json
import logging

from stream_calib.broker.clients import LIBRARY_LOG
from stream_calib.cli.printing import printable
from stream_calib.settings import LogSettings
from stream_calib.times import format_time


class _TextFormatter(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        text = printable(record.getMessage())  # A user's text must not forge a line.
        return f"{format_time(int(record.created) * 1000)} {record.levelname:<7} {text}"


class _JsonFormatter(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        return json.dumps(
            {
                "time": format_time(int(record.created * 1000)),
                "level": record.levelname.lower(),
                "logger": record.name,
                "message": record.getMessage(),
            }
        )


def configure_logging(settings: LogSettings) -> None:
    handler = logging.StreamHandler()
    handler.setFormatter(_JsonFormatter() if settings.format == "json" else _TextFormatter())
    loggers = [logging.getLogger("stream_calib")]
    for logger in loggers + ([LIBRARY_LOG] if settings.level == "debug" else []):
        logger.handlers = [handler]
        logger.setLevel(settings.level.upper())
