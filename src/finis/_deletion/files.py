"""The objects that `-f` names. Only their identity is read, so the rest may hold anything."""

from __future__ import annotations

import json
import os
import re
import sys
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

import yaml

from finis._base.errors import InputError
from finis._base.kind import Kind
from finis._base.yaml import Loader, problem

_SUFFIXES = (".yaml", ".yml", ".json")
_MOST_BYTES = 256 << 20
_MOST_DEPTH = 200
_MOST_ALIASED = 1_000_000
_FIELDS = ("apiVersion", "kind", "metadata", "name", "generateName", "namespace", "items")
_SPACE = re.compile(r"\s*")


class Named(NamedTuple):
    """An object as a manifest names it. `where` is the file and line."""

    kind: Kind
    namespace: str | None
    name: str
    where: str


class _Broken(Exception):
    def __init__(self, line: int, what: str) -> None:
        super().__init__(f"line {line}: {what}")
        self.line, self.what = line, what


class _Fields(dict[str, Any]):
    """The identifying fields of a YAML mapping."""

    line = 0


def read_manifests(sources: Iterable[str], *, recursive: bool = False) -> list[Named]:
    """From files, folders and `-`, standard input. Raises `InputError` at the first fault."""
    named: list[Named] = []
    documents = 0
    sources = list(dict.fromkeys(sources))
    for source in sources:
        for label, data in _contents(source, recursive):
            try:
                for line, document in _documents(data):
                    documents += 1
                    named += _objects(document, label, line)
            except _Broken as error:
                raise InputError(f"{label}, {error}") from None
            except yaml.YAMLError as error:
                raise InputError(f"{label}, {problem(error)}") from None
            except RecursionError:
                raise InputError(f"{label} is nested too deeply to be a manifest") from None
    if not documents:
        # As when the command that should have filled a pipe has failed.
        where = ", ".join("standard input" if source == "-" else source for source in sources)
        raise InputError(f"there is no manifest in {where}")
    return named


def _contents(source: str, recursive: bool) -> Iterator[tuple[str, bytes]]:
    if source == "-":
        yield "standard input", _read(sys.stdin.buffer, "standard input") if sys.stdin else b""
        return
    if re.match("https?://", source):
        raise InputError(f"{source} is a URL; download it, or pipe it to `finis delete -f -`")
    if not source:
        raise InputError("-f is empty; give a file, a folder, or - for standard input")
    try:
        paths = _files(Path(source), recursive) if Path(source).is_dir() else [Path(source)]
        for path in paths:
            with path.open("rb") as file:
                yield str(path), _read(file, str(path))
    except OSError as error:
        raise InputError(f"cannot read {error.filename or source}: {error.strerror}") from None


def _files(folder: Path, recursive: bool) -> list[Path]:
    def fail(error: OSError) -> None:
        raise error

    found = []
    for parent, folders, names in os.walk(folder, onerror=fail):
        # Hidden ones are tools' own: .git, .github, an editor's lock file, macOS's ._name.yaml.
        folders[:] = [name for name in folders if recursive and not name.startswith(".")]
        visible = (name for name in names if not name.startswith("."))
        found += [Path(parent, name) for name in visible if name.lower().endswith(_SUFFIXES)]
    if not found:
        hint = "" if recursive else "; -R also reads the folders in it"
        raise InputError(f"there is no .yaml, .yml or .json file in {folder}{hint}")
    return sorted(found)


def _read(file: BinaryIO, label: str) -> bytes:
    if os.fstat(file.fileno()).st_size <= _MOST_BYTES:
        data = file.read(_MOST_BYTES + 1)
        if len(data) <= _MOST_BYTES:
            return data
    raise InputError(f"{label} is over {_MOST_BYTES >> 20} MiB, which is too large for a manifest")


def _documents(data: bytes) -> list[tuple[int, Any]]:
    """Each document that is not empty, with the line on which it starts."""
    try:
        text = data.decode(json.detect_encoding(data))
    except UnicodeDecodeError as error:
        line = data.count(b"\n", 0, error.start) + 1
        raise _Broken(line, "it is not UTF-8 or UTF-16 text; save it as UTF-8") from None
    if not re.match(r'\s*(\[\s*)?\{\s*"', text):
        return _yaml_documents(text)
    try:
        return list(_json_documents(text))
    except json.JSONDecodeError as error:
        # YAML may start like JSON, as when `---` stands between two objects.
        try:
            return _yaml_documents(text)
        except yaml.YAMLError:
            raise _Broken(error.lineno, f"it is not valid JSON: {error.msg}") from None


def _json_documents(text: str) -> Iterator[tuple[int, Any]]:
    # No number is needed, and Python refuses to convert very long ones.
    decoder = json.JSONDecoder(parse_int=float)
    line, counted, end = 1, 0, 0
    while (space := _SPACE.match(text, end)) and (start := space.end()) < len(text):
        line, counted = line + text.count("\n", counted, start), start
        document, end = decoder.raw_decode(text, start)
        yield line, document


def _yaml_documents(text: str) -> list[tuple[int, Any]]:
    try:
        _check_size(text)
    except yaml.reader.ReaderError:
        if odd := yaml.reader.Reader.NON_PRINTABLE.search(text):
            line = text.count("\n", 0, odd.start()) + 1
            raise _Broken(line, f"YAML allows no character {odd[0]!r}") from None
        raise
    merger = yaml.constructor.SafeConstructor()
    nodes = yaml.compose_all(text, Loader)
    documents = ((node.start_mark.line + 1, _plain(node, merger)) for node in nodes)
    return [(line, document) for line, document in documents if document is not None]


def _check_size(text: str) -> None:
    """Refuse what would overflow the C loader's stack, or stand for more than memory holds."""
    total = aliased = 0
    sizes: dict[str, int] = {}
    opened: list[tuple[str | None, int]] = []
    for event in yaml.parse(text, Loader):
        if isinstance(event, yaml.ScalarEvent):
            total += 1
        elif isinstance(event, yaml.CollectionStartEvent):
            opened.append((event.anchor, total))
            total += 1
            if event.anchor:
                sizes[event.anchor] = _MOST_ALIASED + 1  # It would contain itself.
            if len(opened) > _MOST_DEPTH:
                raise _Broken(_line(event), f"it is nested more than {_MOST_DEPTH} levels deep")
        elif isinstance(event, yaml.CollectionEndEvent):
            anchor, before = opened.pop()
            if anchor:
                sizes[anchor] = total - before
        elif isinstance(event, yaml.AliasEvent):
            size = sizes.get(event.anchor or "", 1)
            total, aliased = total + size, aliased + size
            if aliased > _MOST_ALIASED:
                raise _Broken(_line(event), f"its aliases expand to over {_MOST_ALIASED:,} values")
        elif isinstance(event, yaml.DocumentStartEvent):
            aliased, sizes = 0, {}


def _line(item: yaml.Event | yaml.Node) -> int:
    return item.start_mark.line + 1 if item.start_mark else 0


def _plain(node: yaml.Node, merger: yaml.constructor.SafeConstructor) -> Any:
    if isinstance(node, yaml.SequenceNode):
        return [_plain(item, merger) for item in node.value]
    if not isinstance(node, yaml.MappingNode):
        tag = node.tag.removeprefix("tag:yaml.org,2002:")
        return node.value if tag == "str" else None if tag == "null" else node
    if node not in merger.constructed_objects:
        merger.constructed_objects[node] = None
        keys = [key for key, _ in node.value if key.value in _FIELDS]
        for index, key in enumerate(keys):
            # The last would win, and the object before it be passed over in silence.
            if any(key.value == earlier.value for earlier in keys[:index]):
                raise _Broken(_line(key), f"{key.value} is given twice; is a `---` missing above?")
        merger.flatten_mapping(node)
    fields = _Fields((k.value, _plain(v, merger)) for k, v in node.value if k.value in _FIELDS)
    fields.line = _line(node)
    return fields


def _objects(document: Any, label: str, line: int, implied: Kind | None = None) -> Iterator[Named]:
    if isinstance(document, list):
        for number, item in enumerate(document, 1):
            try:
                yield from _objects(item, label, line, implied)
            except _Broken as error:
                # JSON gives the line only of the list.
                raise _Broken(error.line, f"item {number}: {error.what}") from None
        return
    if not isinstance(document, dict):
        raise _Broken(line, "this is no Kubernetes object, which has apiVersion, kind and metadata")
    line = getattr(document, "line", line)
    if document.get("kind") == "List":
        yield from _objects(document.get("items") or [], label, line)
        return
    try:
        kind = Kind(
            _text(document, "apiVersion", line, implied.api_version if implied else None),
            _text(document, "kind", line, implied.kind if implied else None),
        )
    except InputError as error:
        raise _Broken(line, str(error)) from None
    metadata = document.get("metadata") or {}
    if not isinstance(metadata, dict):
        raise _Broken(line, f"the metadata of this {kind.kind} is not a mapping")
    if kind.kind.endswith("List") and "name" not in metadata and "items" in document:
        # As the API server sends one: its items do not repeat their kind.
        implied = Kind(kind.api_version, kind.kind.removesuffix("List"))
        yield from _objects(document["items"] or [], label, line, implied)
        return
    if kind.group == "kustomize.config.k8s.io":
        raise _Broken(line, "render a kustomization: kubectl kustomize DIR | finis delete -f -")
    if "generateName" in metadata and not metadata.get("name"):
        raise _Broken(line, f"this {kind.kind} has only a generateName; delete it by name or label")
    name = _text(metadata, "name", line)
    namespace = _text(metadata, "namespace", line, "")
    if name in (".", "..") or re.search("[/%]", name) or name != name.strip():
        raise _Broken(line, f"{name!r} cannot be the name of an object")
    if not re.fullmatch("[a-z0-9-]{0,63}", namespace):
        raise _Broken(line, f"{namespace!r} cannot be the name of a namespace")
    yield Named(kind, namespace or None, name, f"{label}, line {line}")


def _text(fields: dict[str, Any], field: str, line: int, default: str | None = None) -> str:
    value = fields.get(field)
    shown = field if field in ("apiVersion", "kind") else f"metadata.{field}"
    if value is None or value == "":
        if default is None:
            raise _Broken(line, f"the object has no {shown}")
        return default
    if isinstance(value, yaml.ScalarNode):
        raise _Broken(_line(value), f'{shown} must be text: write it in quotes, "{value.value}"')
    if not isinstance(value, str):
        hint = "; is this a template that has not been rendered?" * isinstance(value, _Fields)
        raise _Broken(getattr(value, "line", line), f"{shown} must be text{hint}")
    return value
