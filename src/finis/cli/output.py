"""Results to standard output, the rest to standard error, and others' text always as text."""

from __future__ import annotations

import os
import sys
from collections.abc import Iterable
from itertools import islice
from typing import TYPE_CHECKING, Any, TypeAlias

import click

from finis._base.errors import Refused
from finis._base.text import printable

if TYPE_CHECKING:
    from rich.console import Console

    from finis._base.objects import Ref
    from finis._base.resource import Unseen

# Text, or text and a style: "bold", "dim", a colour, or several of those with spaces between.
Part: TypeAlias = str | tuple[str, str]


def is_fancy(*, stderr: bool = False) -> bool:
    """Whether that stream gets colour, trees and live displays rather than plain lines."""
    stream = sys.stderr if stderr else sys.stdout
    plain = os.environ.get("NO_COLOR") or os.environ.get("TERM") == "dumb"
    return not plain and stream is not None and stream.isatty()


def say(*parts: Part) -> None:
    """One line of the result, on standard output."""
    click.echo(_line(parts, is_fancy()))


def say_name(ref: Ref) -> None:
    """One line of `-o name`, as kubectl prints it: `deployment.apps/web`."""
    group = ref.api_version.rpartition("/")[0]
    say(f"{ref.kind.lower()}{group and '.'}{group}/{ref.name}")


def note(*parts: Part) -> None:
    """One line of progress, on standard error."""
    click.echo(_line(parts, is_fancy(stderr=True)), file=sys.stderr)


def warn(message: str) -> None:
    complain("warning", message)


def complain(label: str, message: str) -> None:
    """A message of one or more lines. Later ones are indented, so none can pose as our own."""
    first, *rest = message.split("\n")
    note((f"{label}: ", "bold yellow" if label == "warning" else "bold red"), first)
    for line in rest:
        note("  ", line)


def warn_unseen(unseen: Iterable[Unseen]) -> None:
    """Name the kinds that a scan could not read, in a few lines however many they are."""
    unseen = list(unseen)
    if len(unseen) > 3:
        names = ", ".join(entry.resource for entry in unseen[:3])
        warn(
            f"could not look at {names} and {len(unseen) - 3} more (-o json lists them all)\n"
            f"for example: {unseen[0].reason}"
        )
        return
    for entry in unseen:
        warn(f"could not look at {entry.resource}: {entry.reason}")


def print_json(document: Any) -> None:
    """The one document of `-o json`. It is ASCII, so no control character reaches a terminal."""
    import json

    # In parts: all its pieces at once take five times the memory of the text.
    pieces = json.JSONEncoder(indent=2).iterencode(document)
    while part := "".join(islice(pieces, 50_000)):
        click.echo(part, nl=False)
    click.echo()


def can_ask() -> bool:
    return bool(sys.stdin and sys.stdin.isatty() and sys.stderr.isatty())


def confirm(question: str, *, yes: bool) -> None:
    """Return only with consent: `--yes`, or a yes typed at a terminal. Raises `Refused`."""
    if yes:
        return
    if not can_ask():
        raise Refused("nothing was changed: there is no terminal to ask on; --yes gives consent")
    import signal

    # The event loop's handlers would only note a signal, and leave this read waiting.
    ending = (signal.SIGINT, signal.SIGTERM)
    handlers = {number: signal.signal(number, signal.default_int_handler) for number in ending}
    try:
        click.echo(f"{printable(question)} [y/N] ", nl=False, err=True)
        answer = sys.stdin.readline()
    finally:
        for number, handler in handlers.items():
            signal.signal(number, handler)
    if answer.strip().lower() not in ("y", "yes"):
        raise Refused("nothing was changed: the answer was not yes")


def console(*, stderr: bool = False) -> Console:
    """A rich console that reads no markup. Text from elsewhere still needs `printable`."""
    from rich.console import Console

    fancy = is_fancy(stderr=stderr)
    return Console(
        stderr=stderr,
        force_terminal=fancy,
        color_system="auto" if fancy else None,
        markup=False,
        emoji=False,
        highlight=False,
        soft_wrap=not fancy,
    )


def _line(parts: Iterable[Part], fancy: bool) -> str:
    pieces = []
    for part in parts:
        text, style = (part, "") if isinstance(part, str) else part
        text = printable(text)
        if fancy and style:
            words = set(style.split())
            colour = next(iter(words - {"bold", "dim"}), None)
            text = click.style(
                text, colour, bold="bold" in words or None, dim="dim" in words or None
            )
        pieces.append(text)
    return "".join(pieces)
