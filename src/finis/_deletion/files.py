"""The objects that `-f` names. Only their identity is read, so the rest may hold anything."""

from __future__ import annotations

import re
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import yaml

from finis._base.errors import InputError
from finis._base.kind import Kind
from finis._base.selectors import Selector
from finis._base.text import some_of
from finis._base.yaml import problem, refusal, spacing_hint
from finis._deletion.outline import LONGEST, Fields, NoText, outlines
from finis._deletion.sources import contents, kustomized
from finis._graph.inventory import KEEP_KEYS, keep_mark

_MOST_OBJECTS = 100_000
_HOOK = "helm.sh/hook"


class Named(NamedTuple):
    """An object as a manifest names it. `where` is the file and line; `mark` asks to keep it."""

    kind: Kind
    namespace: str | None
    name: str
    where: str
    mark: str | None = None
    #: On which events Helm runs it, if it is a hook.
    hook: str = ""


def read_manifests(
    sources: Iterable[str],
    *,
    recursive: bool = False,
    kustomization: str | None = None,
    selector: str = "",
) -> list[Named]:
    """From files, folders, URLs and `-`, standard input. Raises `InputError` at the first fault.

    As in kubectl, `selector` goes by the labels in the manifests, not by those in the cluster.
    """
    inputs = [kustomized(kustomization)] if kustomization else contents(sources, recursive)
    return named_in(inputs, selector)


def named_in(
    inputs: Iterable[tuple[str, bytes]], selector: str = "", *, may_be_empty: bool = False
) -> list[Named]:
    """The objects in texts of UTF-8, each of which comes with what to call it in an error."""
    named: list[Named] = []
    wanted, keys = Selector(selector), {_HOOK, *KEEP_KEYS, *re.findall(r"[\w./-]+", selector)}
    seen, empty, labels = 0, True, []
    for label, data in inputs:
        labels.append(label)
        try:
            for line, document in outlines(data, keys):
                empty = False
                for found in _objects(document, label, line):
                    if (seen := seen + 1) > _MOST_OBJECTS:
                        raise refusal(line, f"the input names over {_MOST_OBJECTS:,} objects")
                    if found and wanted.matches(found[1]):
                        named.append(found[0])
        except yaml.YAMLError as error:
            raise InputError(f"{label}, {problem(error)}{spacing_hint(data)}") from None
        except RecursionError:
            raise InputError(f"{label} is nested too deeply to be a manifest") from None
        del data  # Before the next is read.
    if empty and not may_be_empty:
        # As when the command that should have filled a pipe has failed.
        raise InputError(f"there is no manifest in {some_of(labels, 3)}")
    return named


def _objects(
    document: Any, label: str, line: int, implied: Kind | None = None
) -> Iterator[tuple[Named, dict[str, str]] | None]:
    """Each object with its labels, and None for each list, since aliases can multiply those too."""
    if isinstance(document, list):
        yield None
        for item in document:
            yield from _objects(item, label, line, implied)
        return
    if not isinstance(document, Fields):
        raise refusal(line, "this is no Kubernetes object, which has apiVersion, kind and metadata")
    line = document.line
    if document.get("kind") == "List":
        yield from _objects(document.get("items") or [], label, line)
        return
    try:
        kind = Kind(
            _text(document, "apiVersion", line, implied.api_version if implied else None),
            _text(document, "kind", line, implied.kind if implied else None),
        )
    except InputError as error:
        raise refusal(line, str(error)) from None
    metadata = document.get("metadata") or {}
    if not isinstance(metadata, dict):
        raise refusal(line, f"the metadata of this {kind.kind} is not a mapping")
    if kind.kind.endswith("List") and "name" not in metadata and "items" in document:
        # As the API server sends one: its items do not repeat their kind.
        implied = Kind(kind.api_version, kind.kind.removesuffix("List"))
        yield from _objects(document["items"] or [], label, line, implied)
        return
    if kind.group == "kustomize.config.k8s.io":
        raise refusal(line, "this is a kustomization: give its folder with -k")
    if "generateName" in metadata and not metadata.get("name"):
        raise refusal(line, f"this {kind.kind} has only a generateName; delete it by name or label")
    name = _text(metadata, "name", line)
    namespace = _text(metadata, "namespace", line, "")
    if name in (".", "..") or re.search("[/%]", name) or name != name.strip():
        raise refusal(line, f"{name!r} cannot be the name of an object")
    if not re.fullmatch("[a-z0-9-]{0,63}", namespace):
        raise refusal(line, f"{namespace!r} cannot be the name of a namespace")
    labels, annotations = _texts(metadata.get("labels")), _texts(metadata.get("annotations"))
    mark, hook = keep_mark(labels, annotations), annotations.get(_HOOK, "")
    yield Named(kind, namespace or None, name, f"{label}, line {line}", mark, hook), labels


def _texts(fields: Any) -> dict[str, str]:
    """Even `true`, `1` and nothing, without quotes: a selector may spare the object by them."""
    texts = {}
    for key, value in fields.items() if isinstance(fields, Fields) else ():
        if isinstance(value, NoText):
            texts[key] = value.text
        elif isinstance(value, str | None):
            texts[key] = value or ""
    return texts


def _text(fields: dict[str, Any], field: str, line: int, default: str | None = None) -> str:
    value = fields.get(field)
    shown = field if field in ("apiVersion", "kind") else f"metadata.{field}"
    if value is None or value == "":
        if default is None:
            raise refusal(line, f"the object has no {shown}")
        return default
    if isinstance(value, NoText):
        raise refusal(value.line, f'{shown} must be text: write it in quotes, "{value.text}"')
    if not isinstance(value, str):
        hint = "; is this a template that has not been rendered?" * isinstance(value, Fields)
        raise refusal(getattr(value, "line", line), f"{shown} must be text{hint}")
    if len(value) > LONGEST:
        raise refusal(line, f"{shown} is over {LONGEST} characters long")
    return value
