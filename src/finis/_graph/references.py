"""References by name in a spec: `secretRef`, `providerConfigRef`, `claimName` and their like.

No schema says which fields are references, so they are read by the API conventions. A `Reference`
is only a claim about a name: it becomes an edge where an object of a fitting kind has that name.
"""

from __future__ import annotations

import re
from collections.abc import Iterator
from functools import lru_cache
from typing import Any, NamedTuple

from finis._base.groups import is_custom
from finis._base.kind import Kind
from finis._base.objects import Object

_SUFFIX = re.compile(r"(Key)?(Ref|Reference|Selector)s?$|^ref$|Names?$")
_WORD = re.compile(r"[A-Z]+(?![a-z])|[A-Z]?[a-z0-9]+")
_ALIASES = {"claim": "PersistentVolumeClaim", "pvc": "PersistentVolumeClaim"}
_ALIASES |= {"volume": "PersistentVolume", "pv": "PersistentVolume"}
# A bare text is taken for a name only under these, as in `existingSecret: login`.
_BARE = ("secret", "secrets", "configmap", "serviceaccount", "storageclass", "claim")
# And under these, as in `project: shop`. With `Ref` after them they say less of the kind.
_NAMING = (*_BARE, "cluster", "project")
# These point from what is used back at its user.
_BACKWARDS = {("PersistentVolume", "claimRef"), ("VolumeSnapshotContent", "volumeSnapshotRef")}
# Free text and others' schemas, in which a `name` means nothing here.
_OPAQUE = {"labels", "annotations", "matchLabels", "nodeSelector", "openAPIV3Schema"}
# A Pod is on its Node, but does not need it in order to go: deleting a dead Node frees its Pods.
_OPAQUE |= {"nodeName"}
_NOT_SPEC = {"apiVersion", "kind", "metadata", "status", "data", "binaryData", "subjects"}
_DEEPEST = 32


class Reference(NamedTuple):
    """A name that a field gives.

    `kind` and `group` are set where the field states them, and otherwise `stem` hints at the kind:
    it is `tlsSecret` for `tlsSecretRef`. `loose` is true for a `…Ref`, which is certain to mean
    some object. `namespace` is the referrer's own unless the field gives another.
    """

    field: str
    name: str
    namespace: str | None
    stem: str
    kind: str | None = None
    group: str | None = None
    loose: bool = False

    def fit(self, target: Kind, source: Kind) -> int:
        """How well an object of the kind `target` answers it: 0 is not at all, and 2 is best."""
        if self.kind:
            return 2 * (target.kind == self.kind and self.group in (None, target.group))
        return _fit(self.stem, self.loose, target, source)


def references(obj: Object) -> list[Reference]:
    """What a whole object names, each once. Its status is no reference, nor is a Secret's data."""
    found: dict[tuple[Any, ...], Reference] = {}
    for key, value in obj.to_dict().items():
        if key not in _NOT_SPEC:
            for reference in _walk(obj, key, value, 0):
                found.setdefault(reference[1:], reference)
    return list(found.values())


def _walk(obj: Object, key: str, value: Any, depth: int) -> Iterator[Reference]:
    if key in _OPAQUE or depth > _DEEPEST or (obj.kind.kind, key) in _BACKWARDS:
        return
    if isinstance(value, list):
        for item in value:
            yield from _walk(obj, key, item, depth + 1)
    elif isinstance(value, dict):
        if reference := _from_mapping(obj, key, value):
            yield reference
        for inner, item in value.items():
            if isinstance(item, dict | list):
                yield from _walk(obj, inner, item, depth + 1)
            elif reference := _from_text(obj, inner, item, value):
                yield reference
    elif reference := _from_text(obj, key, value, {}):
        yield reference


def _from_mapping(obj: Object, key: str, value: dict[str, Any]) -> Reference | None:
    name, kind = _text(value.get("name")), _text(value.get("kind"))
    stem, loose, _ = _read_key(key)
    if key == "dependsOn":
        stem = obj.kind.kind
    # The items of other lists, such as containers, ports and volumes, define their names.
    elif not (kind or loose or stem.lower().endswith((*_NAMING, "service", "class"))):
        return None
    if not name:
        return None
    group = _text(value.get("apiGroup")) or _text(value.get("group"))
    if version := _text(value.get("apiVersion")):
        group = version.rpartition("/")[0]
    namespace = _text(value.get("namespace")) or obj.namespace
    return Reference(key, name, namespace, stem, kind, group, loose)


def _from_text(obj: Object, key: str, value: Any, beside: dict[str, Any]) -> Reference | None:
    stem, loose, names = _read_key(key)
    if not (names and _text(value)) or key in _OPAQUE:
        return None
    namespace, _, name = value.rpartition("/")
    namespace = namespace or _text(beside.get(f"{stem}Namespace")) or obj.namespace
    return Reference(key, name, namespace, stem, loose=loose)


@lru_cache(maxsize=4096)
def _read_key(key: str) -> tuple[str, bool, bool]:
    """A field's stem, whether it is a `…Ref`, and whether a text in it is a name."""
    suffix = _SUFFIX.search(key)
    if not suffix:
        return key, False, key.lower().endswith(_NAMING)
    return key[: suffix.start()], "ref" in suffix[0].lower(), suffix[2] != "Selector"


@lru_cache(maxsize=65536)
def _fit(stem: str, loose: bool, target: Kind, source: Kind) -> int:
    words = [word.lower() for word in _WORD.findall(stem)]
    tails = {"".join(words[index:]) for index in range(len(words))}
    tails |= {tail.removesuffix("s") for tail in tails}
    kind = target.kind.lower()
    # A namespace is where things are, not something that they use.
    if kind == "namespace":
        return 0
    if kind in tails or any(_ALIASES.get(tail) == target.kind for tail in tails):
        return 2
    related = is_custom(target) and _family(target.group) == _family(source.group)
    # `clusterName` beside a CephCluster, and `instanceRef` beside an SQLInstance.
    if related and words and kind.endswith(words[-1]):
        return 2
    # `credentialsRef` says nothing of its kind, but `secretRef` rules the others out.
    vague = loose and not stem.lower().endswith(_BARE)
    return int(vague and (related or (not target.group and kind in ("secret", "configmap"))))


def _family(group: str) -> str:
    """`s3.aws.upbound.io` and `aws.upbound.io` are one product's."""
    return ".".join(group.split(".")[-2:])


def _text(value: Any) -> str | None:
    return value if isinstance(value, str) and 0 < len(value) <= 320 else None
