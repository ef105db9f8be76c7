"""kubectl's ways to spell a flag, rewritten as click reads them.

click knows neither `--wait=false` nor a value that may be left out, and once it has parsed
`-l=app`, that can no longer be told from `-l =app`.
"""

from __future__ import annotations

from collections import deque
from collections.abc import Collection, Sequence
from typing import Any

import click

_TRUE = ("1", "t", "T", "true", "TRUE", "True")
_FALSE = ("0", "f", "F", "false", "FALSE", "False")


class OptionalValue(click.Option):
    """An option whose value follows `=`. Alone it means `bare`, unless one of `spaced` follows."""

    def __init__(self, *args: Any, bare: str, spaced: Collection[str] = (), **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.bare, self.spaced = bare, spaced


def respell(command: click.Command, args: Sequence[str]) -> list[str]:
    """The arguments of `command`. What it does not know is left for click to complain of."""
    options = {
        name: param
        for param in command.params
        if isinstance(param, click.Option)
        for name in param.opts
    }
    pending = deque(args)
    words: list[list[str]] = []
    while pending and pending[0] != "--":
        if isinstance(command, click.Group) and pending[0] in command.commands:
            name = pending.popleft()
            pending = deque([name, *respell(command.commands[name], pending)])
            break
        word = pending.popleft()
        short = not word.startswith("--")
        name = word[:2] if short else word.partition("=")[0]
        option, rest = options.get(name), word.removeprefix(name)
        # Metacontroller's flags are Go's, where one dash also starts a long name.
        if option is None or (short and rest and f"-{word}".partition("=")[0] in options):
            words.append([word])
        elif option.is_flag and rest.startswith("="):
            words = _switched(words, option, name, rest[1:])
        elif option.is_flag:
            words.append([name])
            if rest:
                pending.appendleft(f"-{rest}")
        elif rest:
            words.append([name, rest.removeprefix("=")] if short else [word])
        elif isinstance(option, OptionalValue) and not (pending and pending[0] in option.spaced):
            words.append([name, option.bare])
        else:
            words.append([name, pending.popleft()] if pending else [name])
    return [*(word for group in words for word in group), *pending]


def _switched(
    words: list[list[str]], option: click.Option, name: str, value: str
) -> list[list[str]]:
    if value in _TRUE or (name, value) == ("--dry-run", "client"):
        return [*words, [name]]
    if value in _FALSE or (name, value) == ("--dry-run", "none"):
        return [
            *(group for group in words if not {*group[:1]} & {*option.opts}),
            option.secondary_opts,
        ]
    raise click.UsageError(f"{name} takes true or false, not {value!r}")
