"""YAML and JSON documents, pruned as they are parsed to the fields that say which object is meant.

A whole document would take some 45 times its size in memory.
"""

from __future__ import annotations

import re
import sys
from collections.abc import Collection, Iterator
from typing import Any, NamedTuple

import msgspec
import yaml

from finis._base.yaml import MERGE, Loader, events, line_of, mark, refusal

# No name is nearly this long. Longer text is cut just past it.
LONGEST = 512

_FIELDS = {"apiVersion", "kind", "metadata", "name", "generateName", "namespace", "items"}
_MOST_KEPT = 1_500_000
_JSON_START = re.compile(rb'\s*+(\[\s*+)?\{\s*+"')
_JSON_TOKEN = re.compile(rb'"(?:[^"\\]++|\\.)*+"|[\[\]{}\n]|[^\s,:\[\]{}"]++')
_JSON_EVENTS = {b"{": yaml.MappingStartEvent, b"[": yaml.SequenceStartEvent}


class Fields(dict[str, Any]):
    """What is kept of a mapping."""

    __slots__ = ("line",)
    line: int


class NoText(NamedTuple):
    """A number or a boolean."""

    text: str
    line: int


def outlines(data: bytes, extra_keys: Collection[str]) -> Iterator[tuple[int, Any]]:
    """Each document that is not empty, and the line on which it starts. Raises `yaml.YAMLError`.

    `extra_keys` are the labels and annotations to keep.
    """
    keys = {*_FIELDS, "labels", "annotations", *extra_keys}
    source, not_json = events(data), None
    if _JSON_START.match(data) and not (not_json := _json_fault(data)):
        source = _json_events(data)
    try:
        for event in source:
            if isinstance(event, yaml.NodeEvent):
                document = _Outliner(source, keys).node(event)
                if document is not None:
                    yield line_of(event), document
    except yaml.reader.ReaderError as error:
        line = data.count(b"\n", 0, error.position) + 1
        odd = data[error.position :][:4].decode(errors="ignore")[:1]
        raise refusal(line, f"YAML allows no character {odd!r}") from None
    except (yaml.parser.ParserError, yaml.scanner.ScannerError) as error:
        # YAML may start like JSON, as when `---` stands between two objects. This is neither.
        raise not_json or error from None


def _json_fault(data: bytes) -> yaml.YAMLError | None:
    """Why this is not JSON values in a row, if it is not."""
    start = 0
    while True:
        try:
            msgspec.json.decode(memoryview(data)[start:], type=msgspec.Raw)
            return None
        except msgspec.DecodeError as error:
            # Its message is all that says where a value ended.
            why, _, at = str(error).removeprefix("JSON is malformed: ").partition(" (byte ")
            start = start + int(at.rstrip(")")) - 1 if at else len(data)
            if why != "trailing characters":
                line = data.count(b"\n", 0, max(start, 0)) + 1
                return refusal(line, f"it is not valid JSON: {why}")


def _json_events(data: bytes) -> Iterator[yaml.Event]:
    """Valid JSON as YAML's events. YAML's parser takes neither all of it, nor values in a row."""
    line, here = 1, mark(1)
    for match in _JSON_TOKEN.finditer(data):
        start, end = match.span()
        token = match[0] if end - start < 16 * LONGEST else b'"%s"' % (b"?" * (LONGEST + 1))
        if token == b"\n":
            line += 1
            here = mark(line)
        elif token.startswith(b'"'):
            text = msgspec.json.decode(token) if b"\\" in token else token[1:-1].decode()
            yield yaml.ScalarEvent(None, None, (False, True), text, here)
        elif token in _JSON_EVENTS:
            yield _JSON_EVENTS[token](None, None, True, here)
        elif token in b"]}":
            yield yaml.CollectionEndEvent()
        else:
            yield yaml.ScalarEvent(None, None, (True, False), token.decode(), here)


class _Outliner:
    """Reads one document from `source`."""

    _resolver = Loader("")

    def __init__(self, source: Iterator[yaml.Event], keys: Collection[str]) -> None:
        self._source, self._keys = source, keys
        self._anchors: dict[str | None, Any] = {}
        self._kept = 0

    def node(self, event: yaml.Event) -> Any:
        """The value that starts with `event`. Aliases share it, so they cost nothing here."""
        assert isinstance(event, yaml.NodeEvent)
        if isinstance(event, yaml.AliasEvent):
            value = self._anchors[event.anchor]
        elif isinstance(event, yaml.ScalarEvent):
            value = self._scalar(event)
            self._kept += min(len(event.value), LONGEST) // 32
        elif isinstance(event, yaml.SequenceStartEvent):
            value = [self.node(item) for item in self._members()]
        else:
            value = self._mapping(line_of(event))
        if event.anchor:
            self._anchors[event.anchor] = value
        self._kept += 1
        if self._kept > _MOST_KEPT:
            raise refusal(line_of(event), "one document holds too many objects; split it")
        return value

    def _members(self) -> Iterator[yaml.Event]:
        for event in self._source:
            if isinstance(event, yaml.CollectionEndEvent):
                return
            yield event

    def _skip(self, event: yaml.Event) -> None:
        """Pass over a value, but for what has an anchor, since a field may refer to that."""
        depth = 0
        while True:
            if isinstance(event, yaml.CollectionEndEvent):
                depth -= 1
            elif getattr(event, "anchor", None) and not isinstance(event, yaml.AliasEvent):
                self.node(event)
            elif isinstance(event, yaml.CollectionStartEvent):
                depth += 1
            if not depth:
                return
            event = next(self._source)

    def _tag(self, event: yaml.ScalarEvent) -> str:
        resolve: Any = self._resolver.resolve
        return str(event.tag or resolve(yaml.ScalarNode, event.value, event.implicit))

    def _scalar(self, event: yaml.ScalarEvent) -> str | NoText | None:
        tag, text = self._tag(event).rpartition("yaml.org,2002:")[2], event.value[: LONGEST + 1]
        if tag in ("int", "float", "bool", "binary"):
            return NoText(text, line_of(event))
        return None if tag == "null" else text

    def _mapping(self, line: int) -> Fields:
        fields, written = Fields(), set()
        fields.line = line
        for event in self._members():
            if isinstance(event, yaml.ScalarEvent) and not event.anchor:
                key = event.value
            else:
                key = self.node(event)
            start = next(self._source)
            if key == "<<" and isinstance(event, yaml.ScalarEvent) and self._tag(event) == MERGE:
                self._merge(fields, self.node(start), line_of(event))
            elif isinstance(key, str) and key in self._keys:
                value = self.node(start)
                # The last would win, and the object before it be passed over in silence.
                if key in written and key in _FIELDS and value != fields[key]:
                    raise refusal(
                        line_of(event), f"{key} is given twice; is a `---` missing above?"
                    )
                fields[sys.intern(key)] = value
                written.add(key)
            else:
                self._skip(start)
        return fields

    def _merge(self, fields: Fields, merged: Any, line: int) -> None:
        added: dict[str, Any] = {}
        for source in reversed(merged) if isinstance(merged, list) else [merged]:
            if not isinstance(source, Fields):
                raise refusal(line, "`<<` takes a mapping, or a list of mappings")
            added |= source
        for key in sorted(added.keys() & fields.keys() & _FIELDS):
            # kubectl lets `<<` win, and kustomize the key above it. Either may have applied this.
            if added[key] != fields[key]:
                raise refusal(line, f"`<<` contradicts the {key} above it; remove one of them")
        fields.update(added)
