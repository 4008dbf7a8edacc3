"""A command that runs for long: its signals and its log."""

import atexit
import json
import logging
import signal
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING

from stream_calib.cli.printing import printable
from stream_calib.times import format_time

if TYPE_CHECKING:
    from stream_calib.settings import LogSettings


def on_signals(act: Callable[[], object]) -> None:
    """Do this when the process is told to end."""
    for each in (signal.SIGTERM, signal.SIGINT):
        signal.signal(each, lambda *_: act())
        # The handler may hold Kafka clients, which must go before the interpreter does.
        atexit.register(signal.signal, each, signal.SIG_IGN)


def exit_on_signals(status: int = 0) -> None:
    on_signals(lambda: sys.exit(status))


@contextmanager
def unwinding_on_sigterm() -> Iterator[None]:
    """By default SIGTERM ends Python at once, and no `finally` runs."""
    before = signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))
    try:
        yield
    finally:
        signal.signal(signal.SIGTERM, before)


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


def configure_logging(settings: "LogSettings") -> None:
    from stream_calib.broker.clients import LIBRARY_LOG

    handler = logging.StreamHandler()
    handler.setFormatter(_JsonFormatter() if settings.format == "json" else _TextFormatter())
    loggers = [logging.getLogger("stream_calib")]
    for logger in loggers + ([LIBRARY_LOG] if settings.level == "debug" else []):
        logger.handlers = [handler]
        logger.setLevel(settings.level.upper())
