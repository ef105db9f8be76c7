"""What could be the controller's, where nothing shows who releases a finalizer."""

from __future__ import annotations

import re
from collections.abc import Hashable, Iterator

from finis import kinds
from finis._base.groups import is_custom
from finis._base.objects import Object
from finis._deletion.rules.reach import Reach
from finis._graph.graph import NAMESPACES, WORKLOADS, Kinds
from finis._graph.rbac import RBAC_KINDS

_CREDENTIALS = Kinds(kinds.Secret, kinds.ServiceAccount, *RBAC_KINDS)
_FILLER = {"com", "org", "dev", "net", "k8s", "kubernetes", "example", "finalizer", "finalizers"}


class Suspects:
    """The workloads, Secrets and RBAC of a plan, in groups that many finalizers share.

    All that were named count. Of those that only go with a namespace, the object's own namespace
    counts; another's do if there is a sign of it, so that one stuck namespace does not hold up all.
    """

    def __init__(self, reach: Reach, blind: bool) -> None:
        self._reach, self._blind = reach, blind
        self._groups: dict[Hashable, list[Object]] = {}
        for obj in reach.doomed.values():
            for key in self._keys(obj):
                self._groups.setdefault(key, []).append(obj)

    def groups(self, obj: Object, finalizer: str, manager: str | None) -> list[Hashable]:
        """The keys of the groups that have to wait for this finalizer."""
        link = self._reach.links.get(obj.uid)
        claim = self._reach.doomed[link.by] if link and link.how == "volume" else obj
        home = claim.namespace
        if obj in NAMESPACES:
            return ["named"]
        if home is None or self._blind:
            return ["named", "contents"]
        words = _words(f"{obj.kind.kind} {obj.kind.group} {finalizer} {manager or ''}")
        near = any(("word", word, home) in self._groups for word in words)
        return ["named", ("in", home), *(("word", word) for word in words if not near)]

    def members(self, key: Hashable, product: str | None) -> list[Object]:
        """A workload that belongs to an object of the same `product` is what that product runs."""
        found = self._groups.get(key, ())
        return [
            obj
            for obj in found
            if all(owner.api_version.rpartition("/")[0] != product for owner in obj.owners)
        ]

    def _keys(self, obj: Object) -> Iterator[Hashable]:
        reach = self._reach
        if obj in WORKLOADS:
            owners = (reach.doomed.get(owner.uid) for owner in obj.owners)
            # Its owner stands for a ReplicaSet or a Pod, and a Job is no controller.
            if any(o and not is_custom(o.kind) and o.kind.group for o in owners):
                return
        elif obj not in _CREDENTIALS or (obj.owners and obj.uid not in reach.named):
            return
        links = (reach.links.get(uid) for uid in reach.above(obj.uid))
        if not any(link and link.how == "namespace" for link in links):
            yield "named"
        elif (obj.kind.kind, obj.name) != ("ServiceAccount", "default"):
            yield from ("contents", ("in", obj.namespace))
        for word in _words(obj.name) if obj in WORKLOADS else ():
            yield from (("word", word), ("word", word, obj.namespace))


def _words(text: str) -> set[str]:
    words = set(re.findall(r"[a-z0-9]{3,}", text.lower())) - _FILLER
    return {word.removesuffix("s") for word in words}
