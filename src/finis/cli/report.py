"""Print a laid-out diagnosis: in colour and wrapped on a terminal, and as it is elsewhere."""

from __future__ import annotations

from collections.abc import Iterable
from typing import TYPE_CHECKING

from finis._base.text import printable
from finis.cli import output

if TYPE_CHECKING:
    from rich.console import Console

    from finis._diagnosis.layout import Line

_STYLES = {
    "": "",
    "headline": "bold",
    "cause": "yellow",
    "good": "green",
    "bad": "red",
    "quiet": "dim",
    "command": "cyan",
}


def show(lines: Iterable[Line]) -> None:
    if output.is_fancy():
        draw(output.console(), lines)
        return
    for line in lines:
        output.say(*(span.text for span in line))


def draw(console: Console, lines: Iterable[Line]) -> None:
    from rich.text import Text

    for line in lines:
        # Leading spans that are indentation or a row's label: what wraps is lined up after them.
        count = next((i for i, span in enumerate(line) if not span.text.startswith("  ")), 0)
        margin, text = (
            Text.assemble(*((printable(span.text), _STYLES[span.role]) for span in part))
            for part in (line[:count], line[count:])
        )
        # A line break inside a command would be pasted with it.
        if any(span.role == "command" for span in line):
            console.print(margin + text, soft_wrap=True)
            continue
        for index, piece in enumerate(text.wrap(console, max(console.width - len(margin), 20))):
            piece.rstrip()
            console.print((Text(" " * len(margin)) if index else margin) + piece, soft_wrap=True)
