"""The one YAML loader, which reads as kubectl does and bounds what a file can cost."""

from __future__ import annotations

import codecs
import io
import json
import math
from collections.abc import Iterator
from itertools import chain
from typing import TYPE_CHECKING, Any

import yaml

if TYPE_CHECKING:
    _Safe = yaml.SafeLoader
else:
    _Safe = getattr(yaml, "CSafeLoader", yaml.SafeLoader)

_TEXT = ("tag:yaml.org,2002:value", "tag:yaml.org,2002:timestamp")
MERGE = "tag:yaml.org,2002:merge"
MOST_DEPTH = 200
_MOST_ALIASED = 1_000_000
_MOST_ANCHORS = 100_000
# The API server takes no request over 3 MiB.
_LONGEST_VALUE = 16 << 20


class Loader(_Safe):
    """Safe, and like kubectl takes `=` and `2024-01-01` as text."""

    def flatten_mapping(self, node: yaml.MappingNode) -> None:
        # To kubectl a merge key overrides the keys above it, where PyYAML lets them stand.
        pairs = []
        for key, value in node.value:
            merged = yaml.MappingNode(node.tag, [(key, value)])
            super().flatten_mapping(merged)
            pairs += merged.value
        node.value = pairs


Loader.yaml_implicit_resolvers = {
    first: [(tag, pattern) for tag, pattern in resolvers if tag not in _TEXT]
    for first, resolvers in _Safe.yaml_implicit_resolvers.items()
}


def as_utf8(data: bytes) -> bytes:
    """Like kubectl, heed a BOM, and put U+FFFD for bytes that are no text."""
    return b"".join(utf8_pieces(iter([data])))


def utf8_pieces(pieces: Iterator[bytes]) -> Iterator[bytes]:
    """`as_utf8` for a file that is read piece by piece."""
    first = next(pieces, b"")
    texts = codecs.iterdecode(chain([first], pieces), json.detect_encoding(first), "replace")
    return (text.encode() for text in texts)


def load_all(data: bytes, *, most: int = 1_000_000) -> list[Any]:
    """Every document, with None for an empty one. Raises `yaml.YAMLError`, also past `most` values.

    It takes up to a kilobyte of memory for each value.
    """
    data = as_utf8(data)
    for _ in events(data, most=most):
        pass
    return list(yaml.load_all(data, Loader))


class _Pieces(io.BytesIO):
    """Counts what the parser reads for one event, all of which it keeps in memory."""

    unparsed = 0

    def read(self, size: int | None = -1, /) -> bytes:
        self.unparsed += size or 0
        if self.unparsed > _LONGEST_VALUE:
            line = self.getvalue().count(b"\n", 0, self.tell() - _LONGEST_VALUE // 2)
            raise refusal(line + 1, f"a value is over {_LONGEST_VALUE >> 20} MiB")
        return super().read(size)


def events(data: bytes, *, most: float = math.inf) -> Iterator[yaml.Event]:
    """The parser's events, up to what would overflow the stack or stand for too many values."""
    total = aliased = 0
    sizes: dict[str, int] = {}
    opened: list[tuple[str | None, int]] = []
    pieces = _Pieces(data)
    for event in iter(Loader(pieces).get_event, None):
        pieces.unparsed = 0
        total += 1
        if isinstance(event, yaml.ScalarEvent):
            if event.anchor:
                sizes[event.anchor] = 1
        elif isinstance(event, yaml.CollectionStartEvent):
            opened.append((event.anchor, total))
            if event.anchor:
                sizes[event.anchor] = _MOST_ALIASED + 1  # It would contain itself.
            if len(opened) > MOST_DEPTH:
                raise refusal(line_of(event), f"it is nested more than {MOST_DEPTH} levels deep")
        elif isinstance(event, yaml.CollectionEndEvent):
            anchor, before = opened.pop()
            if anchor:
                sizes[anchor] = total - before
        elif isinstance(event, yaml.AliasEvent):
            if event.anchor not in sizes:
                raise refusal(line_of(event), "found undefined alias")
            total, aliased = total + sizes[event.anchor], aliased + sizes[event.anchor]
            if aliased > _MOST_ALIASED:
                raise refusal(
                    line_of(event), f"its aliases expand to over {_MOST_ALIASED:,} values"
                )
        elif isinstance(event, yaml.DocumentStartEvent):
            aliased, sizes = 0, {}
        if total > most:
            raise refusal(line_of(event), f"it holds over {most:,} values")
        if len(sizes) > _MOST_ANCHORS:
            raise refusal(line_of(event), f"it has over {_MOST_ANCHORS:,} anchors")
        yield event


def line_of(event: yaml.Event) -> int:
    return event.start_mark.line + 1 if event.start_mark else 0


def mark(line: int) -> yaml.Mark:
    return yaml.Mark("", 0, line - 1, 0, None, 0)


def refusal(line: int, what: str) -> yaml.MarkedYAMLError:
    return yaml.MarkedYAMLError(problem=what, problem_mark=mark(line))


def spacing_hint(data: bytes) -> str:
    """For the end of an error. Text from a web page can hold spaces that are none to YAML."""
    at = max(data.find(b":\xc2\xa0"), data.find(b"\n\xc2\xa0"))
    line = data.count(b"\n", 0, at + 1) + 1
    return f"; line {line} has a no-break space in place of a plain one" * (at >= 0)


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
