"""What depends on what, among the objects that have been seen.

`add` takes an object's metadata, and `read` the whole of it. Only its edges are kept, so memory
grows with objects and not with their size. Every question is answered from an index.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping

import msgspec

from finis import kinds
from finis._base.groups import is_custom
from finis._base.kind import Kind
from finis._base.objects import Object, Ref
from finis._graph import storage
from finis._graph.fields import dig, entries, is_a
from finis._graph.inventory import Inventory, Tag, inventory, tags
from finis._graph.needs import HOOK_KINDS
from finis._graph.rbac import Account, Rbac
from finis._graph.references import Reference, references
from finis._graph.workloads import WORKLOAD_KINDS, account_of


class Kinds:
    """A set of kinds, in any version."""

    def __init__(self, *members: Kind) -> None:
        self._members = {(kind.group, kind.kind) for kind in members}

    def __contains__(self, obj: Object) -> bool:
        return (obj.kind.group, obj.kind.kind) in self._members


NAMESPACES = Kinds(kinds.Namespace)
CRDS = Kinds(kinds.CustomResourceDefinition)
CONTAINERS = Kinds(kinds.Namespace, kinds.CustomResourceDefinition)
#: What keeps Pods running, and Pods.
WORKLOADS = Kinds(*WORKLOAD_KINDS, kinds.ReplicaSet, kinds.Pod, Kind("v1", "ReplicationController"))
HOOKS = Kinds(*HOOK_KINDS)
BINDINGS = Kinds(kinds.RoleBinding, kinds.ClusterRoleBinding)
SERVICES = Kinds(kinds.Service)
GATEWAYS = Kinds(
    Kind("networking.k8s.io/v1", "Ingress"), Kind("gateway.networking.k8s.io/v1", "Gateway")
)
_LONGEST_ANNOTATION = 400


def slim(obj: Object) -> Object:
    """The metadata that the graph reads. Long annotations go: they hold copies of Secrets, too."""
    short = {k: v for k, v in obj.annotations.items() if _is_short(k, v)}
    meta = msgspec.structs.replace(obj._meta, annotations=short or None)
    metadata = msgspec.to_builtins(meta)
    if obj.finalizers:
        # They tell who added a finalizer.
        metadata["managedFields"] = dig(obj, "metadata", "managedFields")
    return Object(obj.kind, msgspec.json.encode({"metadata": metadata}), meta)


def _is_short(key: str, value: str) -> bool:
    return len(value) <= _LONGEST_ANNOTATION and "last-applied" not in key


class Graph:
    """`plurals` gives each served kind's plural, by group and kind."""

    def __init__(self, plurals: Mapping[tuple[str, str], str]) -> None:
        self.plurals = plurals
        self.objects: dict[str, Object] = {}
        #: By an owner's UID, by namespace, and by the name of a CRD.
        self.owned: dict[str, list[Object]] = {}
        self.in_namespace: dict[str, list[Object]] = {}
        self.instances: dict[str, list[Object]] = {}
        self.inventories: dict[str, Inventory] = {}
        #: The spec and status of what `read` was given, for the few kinds whose fields rules read.
        self.bodies: dict[str, Object] = {}
        self.references: dict[str, list[Reference]] = {}
        self._named: dict[tuple[str | None, str], list[Object]] = {}
        self._tagged: dict[Tag, list[Object]] = {}
        self._accounts: dict[str, Account] = {}
        self._pod_labels: dict[str, Mapping[str, str]] = {}
        self._labelled: dict[tuple[str | None, str, str], list[Object]] = {}
        self._rbac: Rbac | None = None

    def add(self, obj: Object) -> None:
        if obj.uid in self.objects:
            return
        self.objects[obj.uid] = obj
        self._named.setdefault((obj.namespace, obj.name), []).append(obj)
        if obj.namespace:
            self.in_namespace.setdefault(obj.namespace, []).append(obj)
        if is_custom(obj.kind):
            self.instances.setdefault(self._crd_name(obj), []).append(obj)
        for uid in {owner.uid for owner in obj.owners}:
            self.owned.setdefault(uid, []).append(obj)
        for tag in tags(obj):
            self._tagged.setdefault(tag, []).append(obj)

    def read(self, whole: Object) -> None:
        uid = whole.uid
        if uid in self.references:
            return
        if uid not in self.objects:
            self.add(slim(whole))
        obj = self.objects[uid]
        self.references[uid] = references(whole)
        if applied := inventory(whole):
            self.inventories[uid] = applied
        if obj in WORKLOADS:
            self._accounts[uid] = account_of(whole)
            labels = dig(whole, "spec", "template", "metadata", "labels") or obj.labels
            self._pod_labels[uid] = labels
            for key, value in labels.items():
                self._labelled.setdefault((obj.namespace, key, value), []).append(obj)
        stores = storage.is_claim(obj) or storage.is_volume(obj)
        if stores or any(obj in some for some in (SERVICES, GATEWAYS, HOOKS, BINDINGS)):
            body = {key: value for key, value in whole.to_dict().items() if key != "metadata"}
            self.bodies[uid] = Object(obj.kind, msgspec.json.encode(body), obj._meta)
            self._rbac = None

    def find(self, group: str, kind: str, namespace: str | None, name: str) -> Object | None:
        """Inventories give some cluster-scoped objects a namespace, so that is looked past."""
        for place in (namespace, None):
            for obj in self._named.get((place, name), ()):
                if (obj.kind.group, obj.kind.kind) == (group, kind):
                    return obj
        return None

    def at(self, ref: Ref) -> Object | None:
        return self.find(ref.api_version.rpartition("/")[0], ref.kind, ref.namespace, ref.name)

    def referred(self, obj: Object) -> Iterator[Object]:
        """What its spec names."""
        for ref in self.references.get(obj.uid, ()):
            places = {ref.namespace, None}
            alike = [o for place in places for o in self._named.get((place, ref.name), ())]
            fits = [ref.fit(other.kind, obj.kind) * (other is not obj) for other in alike]
            best = max(fits, default=0)
            yield from (other for other, fit in zip(alike, fits, strict=True) if fit == best > 0)

    def uses(self, obj: Object) -> list[Object]:
        """What it needs in order to work: what it names, its RBAC, and what serves its API."""
        found: list[Object | None] = list(self.referred(obj))
        if obj in HOOKS or obj in CRDS:
            services = [other for other in found if other and other in SERVICES]
            found += (workload for service in services for workload in self.behind(service))
        if account := self._accounts.get(obj.uid):
            if self._rbac is None:
                self._rbac = Rbac((o for o in self.bodies.values() if o in BINDINGS), False)
            found += (self.objects[binding.uid] for binding in self._rbac.bindings(account))
            found.append(self.find("", "ServiceAccount", *account))
        if is_custom(kind := obj.kind):
            service = kinds.APIService
            found.append(self.crd_of(obj))
            found.append(self.find(service.group, service.kind, None, _api_name(kind)))
        found.append(self.volume(obj))
        return list({other.uid: other for other in found if other}.values())

    def crd_of(self, obj: Object) -> Object | None:
        crd = kinds.CustomResourceDefinition
        return self.find(crd.group, crd.kind, None, self._crd_name(obj))

    def account(self, workload: Object) -> str | None:
        """The name of its service account, if the workload has been read."""
        account = self._accounts.get(workload.uid)
        return account.name if account else None

    def behind(self, service: Object) -> list[Object]:
        """The workloads whose Pods a Service selects."""
        selector = dig(self.bodies.get(service.uid), "spec", "selector") or {}
        alike = (self._labelled.get((service.namespace, k, v), []) for k, v in selector.items())
        fewest = min(alike, key=len, default=[])
        return [obj for obj in fewest if selector.items() <= self._pod_labels[obj.uid].items()]

    def volume(self, claim: Object) -> Object | None:
        """The volume that is bound to a claim, or the content of a snapshot."""
        body = self.bodies.get(claim.uid) if storage.is_claim(claim) else None
        ref = body and storage.volume_of(body)
        volume = self.at(ref) if ref else None
        whole = volume and self.bodies.get(volume.uid)
        return volume if whole and storage.is_bound(whole, claim) else None

    def applied(self, deployer: Object) -> list[Object]:
        """The objects that its inventory lists, or that carry its tracking labels."""
        applied = self.inventories.get(deployer.uid)
        if not applied or applied.remote:
            return []
        listed = (
            self.find(item.group, item.kind, item.namespace or deployer.namespace, item.name)
            for item in applied.items
        )
        tagged = (obj for tag in applied.tags for obj in self._tagged.get(tag, ()))
        return list({o.uid: o for o in (*listed, *tagged) if o and o.uid != deployer.uid}.values())

    def gates(self, hooks: Iterable[Object], kind: Kind, operation: str) -> list[Object]:
        """Those of these webhook configurations that fail such a request when they are down."""
        plural = self.plurals.get((kind.group, kind.kind))
        wanted = {"operations": operation, "apiGroups": kind.group, "resources": plural}
        return [
            hook
            for hook in hooks
            if any(
                all({"*", "*/*", value} & set(rule.get(key) or ()) for key, value in wanted.items())
                for webhook in strict_webhooks(self.bodies[hook.uid])
                for rule in entries(webhook, "rules")
            )
        ]

    def _crd_name(self, obj: Object) -> str:
        return f"{self.plurals.get((obj.kind.group, obj.kind.kind))}.{obj.kind.group}"


def strict_webhooks(hook: Object) -> list[dict[str, object]]:
    """The webhooks of a configuration whose requests fail when their server does not answer."""
    return [entry for entry in entries(hook, "webhooks") if entry.get("failurePolicy") != "Ignore"]


def is_load_balancer(service: Object) -> bool:
    return is_a(service, kinds.Service) and dig(service, "spec", "type") == "LoadBalancer"


def _api_name(kind: Kind) -> str:
    return f"{kind.version}.{kind.group}"
