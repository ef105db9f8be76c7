"""Whether a removal would cut short the cleanup of a controller that is alive."""

from __future__ import annotations

import asyncio
from collections.abc import Iterable, Sequence
from contextlib import suppress
from typing import Any, TypeAlias

import finis
from finis.kinds import Namespace

Pair: TypeAlias = tuple[finis.Object, str]

# What `finalizer_owners` reads. Without these a sweep in a Pod could not see a live owner.
RULES: list[dict[str, Any]] = [
    {"apiGroups": [group], "resources": resources.split(), "verbs": ["get", "list"]}
    for group, resources in {
        "": "namespaces pods events",
        "apps": "deployments statefulsets daemonsets",
        "coordination.k8s.io": "leases",
        "rbac.authorization.k8s.io": "roles rolebindings clusterroles clusterrolebindings",
    }.items()
]


async def alive(kube: finis.Client, pairs: Sequence[Pair]) -> dict[tuple[str, str], str]:
    """What shows that the owner runs, by the object's UID and the finalizer."""
    owners = await kube.finalizer_owners(pairs) if pairs else []
    return {
        (obj.uid, name): "\n".join(
            (
                f"{owner.manager or 'the controller'}, the owner of {name}, looks alive: "
                "its cleanup would be skipped, and it may put the finalizer back",
                *owner.evidence,
            )
        )
        for (obj, name), owner in zip(pairs, owners, strict=True)
        if owner.state == "alive"
    }


def refusal(signs: Iterable[str]) -> str:
    return "\n".join(
        (
            *signs,
            "Nothing was removed. `finis why` says what that controller waits for; "
            "--unsafe cuts its cleanup short all the same",
        )
    )


async def ending(kube: finis.Client, objects: Sequence[finis.Object]) -> set[str]:
    """The UIDs of those whose cleanup is due: they, their owners or their namespace are going."""
    live = [obj for obj in objects if not obj.deleting]
    emptied = await _terminating(kube, {obj.namespace for obj in live})
    due = {obj.uid for obj in objects if obj.deleting or obj.namespace in emptied}
    return due | await _losing_their_owners(kube, live)


async def _terminating(kube: finis.Client, namespaces: set[str | None]) -> set[str]:
    """Those that are being deleted. Their Pods go first, so the rest can look live for long."""
    names = [name for name in namespaces if name]
    found = []
    # Many users may not read Namespaces. `carry_out` still notices a deletion that has begun.
    with suppress(finis.Forbidden, finis.NotFound):
        if len(names) == 1:
            found = [await kube.get(Namespace, names[0], metadata_only=True)]
        elif names:
            found = await kube.list(Namespace, metadata_only=True)
    return {namespace.name for namespace in found if namespace.deleting}


async def _losing_their_owners(kube: finis.Client, objects: Sequence[finis.Object]) -> set[str]:
    """The UIDs of those that the garbage collector takes once deletions under way have ended."""

    async def read(namespace: str | None, owner: finis.OwnerReference) -> finis.Object | None:
        with suppress(finis.ApiError, finis.NotServed, finis.InputError):
            kind = finis.Kind(owner.api_version, owner.kind)
            found = await kube.get(kind, owner.name, namespace=namespace, metadata_only=True)
            return found if found.uid == owner.uid else None
        return None

    known: dict[str, finis.Object | None] = {obj.uid: obj for obj in objects}
    level = list(objects)
    while new := {
        o.uid: (obj.namespace, o) for obj in level for o in obj.owners if o.uid not in known
    }:
        found = await asyncio.gather(*(read(*wanted) for wanted in new.values()))
        known.update(zip(new, found, strict=True))
        level = [obj for obj in found if obj and not obj.deleting]
    above = [obj for obj in known.values() if obj and "orphan" not in obj.finalizers]
    going = {obj.uid for obj in above if obj.deleting}

    def follows(obj: finis.Object) -> bool:
        return bool(obj.owners) and all(owner.uid in going for owner in obj.owners)

    while more := {obj.uid for obj in above if obj.uid not in going and follows(obj)}:
        going |= more
    return {obj.uid for obj in objects if follows(obj)}
