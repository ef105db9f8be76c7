"""What of a release goes ahead of helm, and what stays."""

from __future__ import annotations

import re
from collections.abc import Collection, Iterable, Mapping

from finis._base.objects import Object
from finis._graph.fields import entries
from finis._graph.inventory import keep_mark

_NAME, _NAMESPACE = "meta.helm.sh/release-name", "meta.helm.sh/release-namespace"


def reason_to_keep(obj: Object, manifest_mark: str | None, name: str, namespace: str) -> str | None:
    """Why an object in the manifest of that release stays. helm reads only the manifest's mark."""
    if obj.deleting:
        return None
    if mark := manifest_mark or keep_mark(obj.labels, obj.annotations):
        return f"it is marked {mark}"
    owner = obj.annotations.get(_NAME, name), obj.annotations.get(_NAMESPACE, namespace)
    if owner != (name, namespace):
        return f"it now belongs to release {owner[0]} in namespace {owner[1]}"
    return None


def preceding(after: Mapping[str, Collection[str]], nodes: Iterable[str]) -> set[str]:
    """These nodes of an order, and all that have to go before them."""
    before: dict[str, list[str]] = {}
    for node, later in after.items():
        for other in later:
            before.setdefault(other, []).append(node)
    found = set(nodes)
    todo = list(found)
    for node in todo:
        new = set(before.get(node, ())) - found
        found |= new
        todo += new
    return found


def is_claim_of(claim: Object, stateful_set: Object) -> bool:
    """Whether a whole StatefulSet made this claim. Nothing but the name says so."""
    return claim.namespace == stateful_set.namespace and any(
        re.fullmatch(re.escape(f"{name}-{stateful_set.name}-") + "[0-9]+", claim.name)
        for template in entries(stateful_set, "spec", "volumeClaimTemplates")
        if (name := (template.get("metadata") or {}).get("name"))
    )
