"""The one YAML loader. Give it bytes: it reads BOMs and UTF-16 by itself."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import yaml

if TYPE_CHECKING:
    _Safe = yaml.SafeLoader
else:
    _Safe = getattr(yaml, "CSafeLoader", yaml.SafeLoader)

_TEXT = ("tag:yaml.org,2002:value", "tag:yaml.org,2002:timestamp")


class Loader(_Safe):
    """Safe, and like kubectl takes `=` and `2024-01-01` as text."""


Loader.yaml_implicit_resolvers = {
    first: [(tag, pattern) for tag, pattern in resolvers if tag not in _TEXT]
    for first, resolvers in _Safe.yaml_implicit_resolvers.items()
}


def load_all(data: bytes) -> list[Any]:
    """Every document, with None for an empty one. Raises `yaml.YAMLError`."""
    return list(yaml.load_all(data, Loader))


def problem(error: yaml.YAMLError) -> str:
    """Where and what, as `line 3: ...`. Unlike `str(error)` it quotes none of the input."""
    if isinstance(error, yaml.MarkedYAMLError) and error.problem_mark:
        # What follows a quotation mark is an alias or a tag from the input.
        what = str(error.problem)
        if isinstance(error, yaml.constructor.ConstructorError | yaml.composer.ComposerError):
            what = what.partition(" '")[0]
        if "cannot start any token" in what:
            what += " (a tab, @ or `): indent with spaces, and quote such values"
        return f"line {error.problem_mark.line + 1}: {what}"
    if isinstance(error, yaml.reader.ReaderError):
        return f"byte {error.position}: it is not UTF-8 or UTF-16 text ({error.reason})"
    return "it is not YAML"
