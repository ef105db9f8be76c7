"""What the checks need of every object, taken as the pages of one scan go by.

Objects that a check cannot tell apart share one sample, so that memory grows by a reference for
each object and not by the object.
"""

from __future__ import annotations

import sys
from collections.abc import Hashable, Iterable
from typing import NamedTuple

from finis._base import builtin
from finis._base.kind import Kind
from finis._base.objects import Object, OwnerReference, Ref
from finis._base.resource import Unseen
from finis._base.selectors import Selector
from finis._diagnosis.rules import waits
from finis._diagnosis.rules.admission_config import Gate
from finis._graph import managers
from finis._graph.fields import trim


class Holders(NamedTuple):
    """Live objects of one kind and namespace that have a finalizer from the same author."""

    finalizer: str
    sample: Object
    refs: list[Ref]


class Census:
    """`gates` are the webhooks and policies for which it keeps `subjects` to try a deletion on."""

    def __init__(self, gates: Iterable[Gate]) -> None:
        selectors = {str(Selector(gate.spec.get("objectSelector"))) for gate in gates}
        self._selectors = [Selector(text) for text in sorted(selectors)]
        self.by_uid: dict[str, Ref] = {}
        self.by_kind: dict[Kind, Ref] = {}
        self.deleting: list[Object] = []
        self.holders: dict[Hashable, Holders] = {}
        self.dependents: dict[tuple[str | None, OwnerReference], list[Ref]] = {}
        self.subjects: dict[Hashable, Object] = {}
        self.unseen: list[Unseen] = []

    def take(self, obj: Object) -> None:
        # A list that expires starts again, and some objects are served under two groups.
        if obj.uid in self.by_uid:
            return
        kind, namespace = obj.kind, obj.namespace and sys.intern(obj.namespace)
        ref = self.by_uid[obj.uid] = Ref(kind.api_version, kind.kind, namespace, obj.name, obj.uid)
        self.by_kind.setdefault(kind, ref)
        if obj.deleting:
            self.deleting.append(trim(obj))
            return
        for owner in obj.owners:
            self.dependents.setdefault((namespace, owner), []).append(ref)
        for finalizer in dict.fromkeys(obj.finalizers):
            # A cloud's controller is installed and removed like any other.
            if finalizer == builtin.LOAD_BALANCER or not waits.applies(finalizer, obj):
                key = (kind, namespace, finalizer, managers.author(obj, finalizer).manager)
                if key not in self.holders:
                    self.holders[key] = Holders(finalizer, trim(obj), [])
                self.holders[key].refs.append(ref)
        if any(selected := tuple(selector.matches(obj.labels) for selector in self._selectors)):
            likeness = (kind, namespace, bool(obj.finalizers), selected)
            if likeness not in self.subjects:
                self.subjects[likeness] = trim(obj)
