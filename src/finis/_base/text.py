"""Words for people: counts, lists and durations, and a cluster's text made safe to show."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from datetime import timedelta


def printable(text: str) -> str:
    """One line in which escape sequences, line breaks and invisible characters are spelled out."""
    if text.isprintable():
        return text
    return "".join(c if c.isprintable() else c.encode("unicode_escape").decode() for c in text)


def plural(noun: str) -> str:
    """The plural that English suggests, of a noun or a kind."""
    if noun.endswith(("ss", "us", "is", "as", "x", "z", "ch", "sh")):
        return f"{noun}es"
    if noun.endswith("s"):
        return noun
    return f"{noun[:-1]}ies" if noun.endswith("y") and noun[-2:-1] not in "aeiou" else f"{noun}s"


def count(number: int, noun: str) -> str:
    """`1 object`, `1,200 objects`."""
    return f"{number:,} {noun if number == 1 else plural(noun)}"


def some_of(items: Sequence[object], most: int) -> str:
    """`a, b and 1,200 more`."""
    more = f" and {len(items) - most:,} more" if len(items) > most else ""
    return ", ".join(map(str, items[:most])) + more


def duration(span: timedelta) -> str:
    """`2m13s`, `5h2m`, `3d4h`: the two largest units."""
    minutes, seconds = divmod(max(int(span.total_seconds()), 0), 60)
    hours, minutes = divmod(minutes, 60)
    days, hours = divmod(hours, 24)
    parts = [(days, "d"), (hours, "h"), (minutes, "m"), (seconds, "s")]
    first = next((index for index, (number, _) in enumerate(parts) if number), 3)
    return "".join(f"{n}{unit}" for n, unit in parts[first : first + 2] if n) or "0s"
