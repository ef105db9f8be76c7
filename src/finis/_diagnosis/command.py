"""Shell commands that finis suggests. Whatever a cluster calls its objects stays one word."""

from __future__ import annotations

import shlex
from collections.abc import Iterable
from typing import NamedTuple


class Command(NamedTuple):
    """`VERB… TYPE/NAME… -n NAMESPACE OPTION…`, fed `stdin` if there is any.

    With `takes_type`, a bare TYPE may stand for the names where they are too many to show.
    """

    verb: tuple[str, ...]
    type: str = ""
    names: tuple[str, ...] = ()
    namespace: str | None = None
    options: tuple[str, ...] = ()
    stdin: str = ""
    takes_type: bool = False

    def text(self, *, for_terminal: bool = False) -> str:
        """For any POSIX shell; or, `for_terminal`, with unprintable characters as bash escapes."""
        quote = _quote_visibly if for_terminal else shlex.quote
        targets = [f"{self.type}/{name}" for name in self.names] or [self.type] * bool(self.type)
        scope = ["-n", self.namespace] if self.namespace else []
        line = " ".join(map(quote, [*self.verb, *targets, *scope, *self.options]))
        return f"printf %s {quote(self.stdin)} | {line}" if self.stdin else line


def merge(commands: Iterable[Command], most: int) -> list[Command]:
    """The same work in fewer commands.

    Only a command that `takes_type` is ever widened, and only where it would name more than `most`
    objects or namespaces.
    """
    places: dict[Command, dict[str | None, dict[str, None]]] = {}
    for command in commands:
        alike = places.setdefault(command._replace(names=(), namespace=None), {})
        alike.setdefault(command.namespace, {}).update(dict.fromkeys(command.names))
    merged = []
    for command, namespaces in places.items():
        if command.takes_type and len(namespaces) > most:
            merged.append(command._replace(options=("-A", *command.options)))
            continue
        for namespace, names in namespaces.items():
            if not command.takes_type or len(names) <= most:
                merged.append(command._replace(names=tuple(names), namespace=namespace))
            elif namespace:
                merged.append(command._replace(namespace=namespace))
            else:
                merged.append(command._replace(options=("-A", *command.options)))
    return merged


def _quote_visibly(word: str) -> str:
    if word.isprintable():
        return shlex.quote(word)
    spelled = (
        c if c.isprintable() and c not in "'\\" else "".join(f"\\x{b:02x}" for b in c.encode())
        for c in word
    )
    return f"$'{''.join(spelled)}'"
