"""Log lines that name the object of the running pass, whoever wrote them."""

from __future__ import annotations

import json
import logging
from datetime import UTC, datetime
from typing import Any

from finis._base.errors import InputError
from finis._base.text import printable
from finis._loop.writes import current_pass

_LEVELS = ("debug", "info", "warning", "error")
_STANDARD = {*vars(logging.makeLogRecord({})), "message", "asctime"}


def set_up(log_format: str | None, level: str | None) -> None:
    """Log to standard error. A program's own set-up stands, unless a format is asked for."""
    if log_format not in (None, "text", "json"):
        raise InputError(f"{log_format!r} is no log format: use text or json")
    if level not in (None, *_LEVELS):
        raise InputError(f"{level!r} is no log level: use {', '.join(_LEVELS)}")
    root = logging.getLogger()
    if log_format or not root.handlers:
        handler = logging.StreamHandler()
        handler.setFormatter(_Json() if log_format == "json" else _Text())
        logging.basicConfig(handlers=[handler], level=logging.INFO, force=True)
        logging.captureWarnings(True)
    if level:
        root.setLevel(level.upper())


def format_in_use() -> str:
    formatters = (handler.formatter for handler in logging.getLogger().handlers)
    return "json" if any(isinstance(each, _Json) for each in formatters) else "text"


def _time(record: logging.LogRecord) -> str:
    moment = datetime.fromtimestamp(record.created, UTC)
    return moment.isoformat(timespec="milliseconds").replace("+00:00", "Z")


def _message(record: logging.LogRecord) -> str:
    # finis names the object itself, for the sake of programs that format their own logs.
    running = current_pass.get()
    return record.getMessage().removeprefix(f"{running.key}: " if running else "")


class _Trace(logging.Formatter):
    def trace(self, record: logging.LogRecord) -> str:
        error = self.formatException(record.exc_info) if record.exc_info else None
        return "\n".join(filter(None, (error, record.stack_info)))


class _Text(_Trace):
    def format(self, record: logging.LogRecord) -> str:
        running = current_pass.get()
        about = f"[{running.loop}] {running.key}: " if running else ""
        lines = [f"{_time(record)} {record.levelname:<7} {about}{_message(record)}"]
        if trace := self.trace(record):
            # Indented, so that no line of an exception's text can pose as a record.
            lines += (f"    {line}" for line in trace.split("\n"))
        return "\n".join(map(printable, lines))


class _Json(_Trace):
    def format(self, record: logging.LogRecord) -> str:
        fields: dict[str, Any] = {
            "ts": _time(record),
            "level": record.levelname.lower(),
            "logger": record.name,
            "msg": _message(record),
        }
        if running := current_pass.get():
            kind, namespace, name = running.key
            fields.update(controller=running.loop, kind=kind.kind, namespace=namespace, name=name)
        if trace := self.trace(record):
            fields["stacktrace"] = trace
        for name, value in vars(record).items():
            if name not in _STANDARD:
                fields.setdefault(name, value)
        return json.dumps(fields, default=str, skipkeys=True)
