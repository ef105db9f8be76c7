"""What a deployer such as Flux, Argo CD or Helm has applied, and so deletes in its cleanup.

The evidence is on both ends: an inventory in the deployer's status, and tracking labels and
annotations on what it applied. Tools that copy those forms are read in the same way.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

from finis import names
from finis._base.builtin import foreign_finalizers
from finis._base.groups import is_custom
from finis._base.objects import Object
from finis._graph.fields import dig, entries

_RELEASE_NAME = "meta.helm.sh/release-name"
_ARGO = "argoproj.io"
HELM = "helm.sh"
INSTANCE = "app.kubernetes.io/instance"
HELM_POLICY = "helm.sh/resource-policy"
_ARGO_OPTIONS = "argocd.argoproj.io/sync-options"
_KEEP = {
    HELM_POLICY: ("keep",),
    "kustomize.toolkit.fluxcd.io/prune": ("disabled",),
    "fluxcd.controlplane.io/prune": ("disabled",),
    _ARGO_OPTIONS: ("delete=false", "prune=false"),
    "cli-utils.sigs.k8s.io/on-remove": ("keep",),
    "client.lifecycle.config.k8s.io/deletion": ("detach",),
    "kapp.k14s.io/delete-strategy": ("orphan",),
}
KEEP_KEYS = frozenset(_KEEP)


class Item(NamedTuple):
    """An entry of an inventory. It may name an object that does not exist."""

    group: str
    version: str
    kind: str
    namespace: str | None
    name: str


class Tag(NamedTuple):
    """How an applied object names its deployer. `tool` is a label's prefix, or a tool's domain."""

    tool: str
    namespace: str
    name: str


class Inventory(NamedTuple):
    """What one deployer has applied: the `items`, and any object that carries one of the `tags`.

    `prunes` is whether its cleanup deletes them, and `remote` whether they are in another cluster.
    """

    items: tuple[Item, ...]
    tags: tuple[Tag, ...]
    prunes: bool
    remote: bool


def keep_mark(labels: Mapping[str, Any], annotations: Mapping[str, Any]) -> str | None:
    """The mark that asks tools not to delete an object, as `key: value`, if it has one."""
    for source in (annotations, labels):
        for key in sorted(source.keys() & _KEEP.keys()):
            if not _options(source[key]).isdisjoint(_KEEP[key]):
                return f"{key}: {source[key]}"
    return None


def tags(obj: Object) -> list[Tag]:
    """The deployers that an object names. Metadata is enough."""
    labels, annotations = obj.labels, obj.annotations
    found = []
    if owner := labels.get(names.OWNER_LABEL):
        found.append(Tag(names.PREFIX, "", owner))
    # Controllers copy their parent's labels and annotations to objects that no deployer applied.
    if obj.controller or obj.kind.kind == "Endpoints":
        return found
    for source in (labels, annotations):
        for key, name in source.items():
            if key.endswith("/name") and (tool := key[:-5]) != "app.kubernetes.io":
                found.append(Tag(tool, source.get(f"{tool}/namespace", ""), name))
    if release := annotations.get(_RELEASE_NAME):
        found.append(Tag(HELM, annotations.get("meta.helm.sh/release-namespace", ""), release))
    application, _, rest = annotations.get("argocd.argoproj.io/tracking-id", "").partition(":")
    # Argo CD ignores an ID that was copied from another object.
    if not rest.endswith(f"/{obj.name}"):
        application = labels.get("argocd.argoproj.io/instance", "")
    if application:
        found.append(Tag(_ARGO, "", application))
    elif application := labels.get(INSTANCE, ""):
        found.append(Tag(INSTANCE, "", application))
    return found


def label_of(tag: Tag) -> str | None:
    """The label that every object with this tag has, so that a server can select them."""
    if tag.tool == names.PREFIX:
        return names.OWNER_LABEL
    if tag.tool == INSTANCE:
        return INSTANCE
    return None if tag.tool in (_ARGO, HELM) else f"{tag.tool}/name"


def inventory(obj: Object) -> Inventory | None:
    """What a whole object may have applied; None if it has no cleanup that could delete any."""
    finalizers = foreign_finalizers(obj)
    body = obj.to_dict() if finalizers else {}
    found: list[Tag] = []
    if any(name.startswith(names.CHILDREN_FINALIZER) for name in finalizers):
        found.append(Tag(names.PREFIX, "", obj.uid))
    if not (finalizers and is_custom(obj.kind)):
        return Inventory((), tuple(found), True, False) if found else None
    items = tuple(dict.fromkeys(_items(body)))
    domains = [name.partition("/")[0] for name in finalizers if "/" in name]
    for tool in dict.fromkeys([obj.kind.group, *domains]):
        if tool != _ARGO and not tool.endswith(names.PREFIX):
            found.append(Tag(tool, obj.namespace or "", obj.name))
    if _is_application(obj):
        # Helm charts set the instance label too, so it counts only where no inventory says better.
        for tool in (_ARGO,) if items else (_ARGO, INSTANCE):
            found += [Tag(tool, "", obj.name), Tag(tool, "", f"{obj.namespace}_{obj.name}")]
    if _is_release(obj):
        found.append(_release(obj, body))
    return Inventory(items, tuple(found), _prunes(obj, body), _is_remote(obj, body))


def spares(deployer: Object, obj: Object) -> bool:
    """Whether this deployer's cleanup leaves the object. Each tool heeds only its own marks."""
    kept = "keep" in _options(obj.annotations.get(HELM_POLICY))
    if _is_application(deployer):
        options = _options(obj.annotations.get(_ARGO_OPTIONS))
        return kept or "delete=false" in options or obj.kind.kind == "CustomResourceDefinition"
    if _is_release(deployer):
        # Flux labels the CRDs of a chart's crds/ folder too, but they are no part of the release.
        loose = obj.kind.kind == "CustomResourceDefinition" and _RELEASE_NAME not in obj.annotations
        return kept or loose
    return any(
        "disabled" in _options(source.get(f"{deployer.kind.group}/{switch}"))
        for source in (obj.labels, obj.annotations)
        for switch in ("prune", "reconcile")
    )


def _items(body: dict[str, Any]) -> Iterator[Item]:
    for entry in entries(body, "status", "inventory", "entries"):
        parts = str(entry.get("id")).split("_")
        if len(parts) >= 4:
            # The colons that RBAC allows in a name are written as two underscores.
            name = "_".join(parts[1:-2]).replace("__", ":")
            yield Item(parts[-2], str(entry.get("v") or "v1"), parts[-1], parts[0] or None, name)
    for entry in (*entries(body, "status", "resources"), *entries(body, "status", "inventory")):
        text = {key: value for key, value in entry.items() if isinstance(value, str)}
        if text.get("kind") and text.get("name"):
            group, _, version = text.get("apiVersion", "").rpartition("/")
            group, version = text.get("group", group), text.get("version") or version or "v1"
            yield Item(group, version, text["kind"], text.get("namespace") or None, text["name"])


def _prunes(obj: Object, body: dict[str, Any]) -> bool:
    if _is_application(obj):
        return not all(name.startswith(("pre-delete", "post-delete")) for name in obj.finalizers)
    if obj.kind.group.endswith(".fluxcd.io") and dig(body, "spec", "suspend") is True:
        return False
    policy = dig(body, "spec", "deletionPolicy")
    if policy in ("Delete", "WaitForTermination"):
        return True
    return policy != "Orphan" and dig(body, "spec", "prune") is not False


def _is_remote(obj: Object, body: dict[str, Any]) -> bool:
    if not _is_application(obj):
        return bool(dig(body, "spec", "kubeConfig"))
    server, name = (dig(body, "spec", "destination", key) for key in ("server", "name"))
    if server:
        return not str(server).startswith("https://kubernetes.default")
    return name not in (None, "", "in-cluster")


def _release(obj: Object, body: dict[str, Any]) -> Tag:
    latest = next(iter(entries(body, "status", "history")), {})
    target = dig(body, "spec", "targetNamespace")
    # Flux puts the target namespace before a release name that it chooses itself.
    default = f"{target}-{obj.name}" if target and obj.kind.kind == "HelmRelease" else obj.name
    name = latest.get("name") or dig(body, "spec", "releaseName") or default
    return Tag(HELM, str(latest.get("namespace") or target or obj.namespace), str(name))


def _is_application(obj: Object) -> bool:
    return (obj.kind.group, obj.kind.kind) == (_ARGO, "Application")


def _is_release(obj: Object) -> bool:
    # Flux's HelmChart is a source, and installs nothing.
    return obj.kind.kind == "HelmRelease" or obj.kind.group.startswith("helm.")


def _options(value: Any) -> set[str]:
    return {option.strip().lower() for option in str(value or "").split(",")}
