"""Flags as Go's `flag` package and controller-runtime's logger read them."""

from __future__ import annotations

import json
import logging
from typing import Any

import click

from finis.cli.options import DURATION

_BOOLEANS = ("--leader-election", "--zap-devel")
_LEVELS = {"debug": "debug", "info": "info", "error": "error", "panic": "error"}
# From this verbosity on, the Go program logs each pass.
_DEBUG_VERBOSITY = 5
_PER_SECOND = {"epoch": 1, "millis": 1000, "nanos": 10**9}
TIME_ENCODINGS = (*_PER_SECOND, "iso8601", "rfc3339", "rfc3339nano")
#: In `ctx.meta`: the words that Go would not have read.
UNREAD = "finis.unread"


class GoCommand(click.Command):
    """Long options with one dash or two, and booleans that are bare or take `=true`."""

    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        known = {name for param in self.get_params(ctx) for name in param.opts}
        words: list[str] = []
        for index, word in enumerate(args):
            if words and words[-1].removesuffix("=true") in _BOOLEANS and word[:1] != "-":
                # As in `--leader-election true`: Go stops at the first word that is no flag.
                ctx.meta[UNREAD] = args[index:]
                break
            if word.startswith("-") and f"-{word}".partition("=")[0] in known:
                word = f"-{word}"
            if word != "--kubeconfig=":
                words.append(f"{word}=true" if word in _BOOLEANS else word)
        return super().parse_args(ctx, words)


def interval(ctx: click.Context, param: click.Parameter, value: str) -> float:
    """A duration's seconds. Go allows a negative one, which means what 0 does."""
    seconds: float = DURATION.convert(value.lstrip("+-"), param, ctx)
    return 0 if value.startswith("-") else seconds


def log_level(ctx: click.Context, param: click.Parameter, value: str | None) -> str | None:
    if value is not None and value.isdecimal():
        return "debug" if int(value) >= _DEBUG_VERBOSITY else "info"
    if value is not None and value.lower() not in _LEVELS:
        raise click.BadParameter(f"{value!r} is not debug, info, error or a number")
    return value and _LEVELS[value.lower()]


def logging_for(flags: dict[str, Any]) -> tuple[str | None, str | None]:
    """The format and the level that the `--zap-*` flags ask for, if any is given."""
    if all(value is None for name, value in flags.items() if name.startswith("zap_")):
        return None, None
    devel = flags["zap_devel"]
    encoder = flags["zap_encoder"] or ("console" if devel else "json")
    level = flags["zap_log_level"] or ("debug" if devel else None)
    return "json" if encoder == "json" else "text", level


def use_time_encoding(encoding: str | None) -> None:
    """Have `ts` in the JSON logs, which are set up already, be a number if that is asked for."""
    for handler in logging.getLogger().handlers:
        if encoding in _PER_SECOND and handler.formatter:
            handler.setFormatter(_NumericTime(handler.formatter, _PER_SECOND[encoding]))


class _NumericTime(logging.Formatter):
    def __init__(self, inner: logging.Formatter, per_second: int) -> None:
        super().__init__()
        self._inner = inner
        self._per_second = per_second

    def format(self, record: logging.LogRecord) -> str:
        moment = record.created * self._per_second
        fields = json.loads(self._inner.format(record))
        return json.dumps(fields | {"ts": int(moment) if self._per_second > 1000 else moment})
