"""Durations as Go, and so Kubernetes, writes them."""

import re

from finis._base.errors import InputError

_SECONDS = {
    "ns": 1e-9, "us": 1e-6, "µs": 1e-6, "μs": 1e-6, "ms": 1e-3,
    "s": 1, "m": 60, "h": 3600, "d": 86400,
}  # fmt: skip
_TERM = rf"([0-9]+(?:\.[0-9]*)?|\.[0-9]+)({'|'.join(_SECONDS)})"
# Go's limit too, about 290 years. Far beyond it, dates overflow.
_LONGEST = 9.2e9


def parse_duration(text: str) -> float:
    """The seconds in a duration such as `500ms`, `1h30m` or `-5s`. Raises `InputError`.

    The syntax is Go's, which Kubernetes objects use, with `d` for days added.
    """
    if re.fullmatch(f"[+-]?(?:0|(?:{_TERM})+)", text):
        seconds = sum(float(number) * _SECONDS[unit] for number, unit in re.findall(_TERM, text))
        if seconds <= _LONGEST:
            return -seconds if text.startswith("-") else seconds
    raise InputError(f"{text!r} is no duration, such as 90s, 5m or 1h30m")
