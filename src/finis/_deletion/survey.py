"""Reading as much of the cluster as a plan needs, and no more. Nothing here changes it.

What goes decides what has to be read, and what is read can show that more goes: a claim leads to
its volume, an owner to a CRD and its objects. So the two take turns until neither grows.
"""

from __future__ import annotations

from collections.abc import Hashable, Iterator, Sequence

from finis import kinds
from finis._base.builtin import foreign_finalizers
from finis._base.groups import is_custom
from finis._base.kind import Kind
from finis._base.objects import Object, Ref
from finis._base.resource import Resource, Unseen
from finis._deletion.bodies import Reader
from finis._deletion.dependents import Finder, Scope, former_owners, is_wide
from finis._deletion.rules.cascade import Cascade, cleanups
from finis._deletion.rules.cost import Effect, Unread
from finis._deletion.rules.reach import Reach
from finis._graph import storage
from finis._graph.fields import condition
from finis._graph.graph import CONTAINERS, CRDS, HOOKS, NAMESPACES, SERVICES, WORKLOADS, Graph, slim
from finis._graph.inventory import HELM, INSTANCE, label_of
from finis._graph.needs import HOOK_KINDS
from finis._kube.api import Api
from finis._kube.concurrency import each
from finis._kube.scan import scan

# A Bucket names a ProviderConfig, which names a Secret: so far go objects that stay.
_HOPS = 3
# An owner in these groups stands for its ReplicaSets and Pods.
_RUNNERS = ("apps/v1", "batch/v1")
# What a namespace may cost if these cannot be listed. `--refuse` must not pass for want of a look.
_IF_UNLISTED: dict[str, tuple[Effect, str]] = {
    "persistentvolumeclaims": ("data", "data may be destroyed: finis cannot list its claims"),
    "services": ("address", "an address may be given up: finis cannot list its Services"),
}


class Survey:
    """`unread` is what would go, as far as the cluster shows, but could not be looked at."""

    def __init__(self, api: Api, finder: Finder, resources: Sequence[Resource]) -> None:
        self._api, self._finder, self._resources = api, finder, resources
        self.graph = Graph({(r.kind.group, r.kind.kind): r.plural for r in resources})
        self.unread: list[Unread] = []
        self._reader = Reader(api, self.graph, resources)
        self._unseen: set[Unseen] = set()
        # Namespaces searched for dependents, with None for all; and those read in full.
        self._searched: set[str | None] = set()
        self._emptied: set[str] = set()
        self._done: set[str] = set()
        self._fitting: dict[Hashable, list[Kind]] = {}

    @property
    def unseen(self) -> list[Unseen]:
        return [*self._reader.unseen, *self._finder.unseen, *self._unseen]

    async def reach(
        self, named: Sequence[Object], cascade: Cascade, absent: Sequence[Ref]
    ) -> Reach:
        """All that goes with `named`, and what `absent` objects have left that is still going."""
        graph = self.graph
        for obj in named:
            graph.add(obj)
        await self._search(named, {ref.namespace for ref in absent})
        gone = former_owners(absent, graph.objects.values())
        while True:
            reach = Reach(graph, named, cascade, gone)
            size = len(graph.objects) + len(graph.references)
            doomed = list(reach.doomed.values())
            await self._search(doomed, set())
            await each([o for o in doomed if o in CRDS and self._is_new(o.uid)], self._instances)
            await self._reader.read(obj.ref for obj in doomed if _has_effects(obj))
            await self._reader.read(ref for _, ref in self._volumes(doomed))
            await self._applied(doomed)
            if size == len(graph.objects) + len(graph.references):
                self.unread += self._unreadable(doomed)
                return reach

    async def read_needs(self, reach: Reach) -> None:
        """The references of what goes, which decide the order, and the webhooks that it serves."""
        doomed = list(reach.doomed.values())
        held = [obj for obj in doomed if cleanups(obj)]
        named_kinds = {reach.doomed[uid].kind for uid in reach.named}
        mixed = len(named_kinds) > 1 or (len(reach.named) > 1 and bool(reach.links))
        # A volume's provisioner may be among the contents, and then its claim's users go ahead.
        mixed |= bool(reach.reclaimed()) and any(obj in CONTAINERS for obj in doomed)
        if mixed or (held and len(doomed) > 1):
            await self._reader.read(obj.ref for obj in doomed)
            sources = held
            for _ in range(_HOPS):
                await self._reader.read(ref for obj in sources for ref in self._guesses(obj))
                sources = list({o.uid: o for s in sources for o in self.graph.referred(s)}.values())
        if any(obj in SERVICES or obj in WORKLOADS for obj in doomed):
            await self._hooks(doomed)

    async def held_elsewhere(self, reach: Reach) -> list[Object]:
        """The objects that stay and have a cleanup, if a workload goes that could be running it."""
        workloads = [
            obj
            for obj in reach.doomed.values()
            if obj in WORKLOADS and not any(o.api_version in _RUNNERS for o in obj.owners)
        ]
        if not workloads:
            return []
        if None not in self._searched:
            await self._reader.read(obj.ref for obj in workloads)
            # Deleting an ordinary program should not list every Pod and Secret, nor say it can't.
            ordinary = all(self.graph.account(obj) in (None, "default") for obj in workloads)
            found, unseen = await self._finder.scan(Scope(None, custom_only=ordinary))
            self._add(found)
            self._unseen.update(() if ordinary else unseen)
        return [o for o in self.graph.objects.values() if cleanups(o) and o.uid not in reach.doomed]

    def _is_new(self, key: str) -> bool:
        new = key not in self._done
        self._done.add(key)
        return new

    def _add(self, objects: Sequence[Object]) -> None:
        for obj in objects:
            self.graph.add(obj)

    async def _search(self, doomed: Sequence[Object], more: set[str | None]) -> None:
        emptied = {obj.name for obj in doomed if obj in NAMESPACES} - self._emptied
        # A volume owns nothing, and a search from it would be one of the whole cluster.
        places = more | {obj.namespace for obj in doomed if not storage.is_volume(obj)}
        places = set() if None in self._searched else places - self._searched
        if places or emptied:
            places |= emptied
            self._add(await self._finder.around(places, frozenset(emptied)))
            self._searched |= {None} if is_wide(places) else places
            self._emptied |= emptied

    async def _instances(self, crd: Object) -> None:
        resource = next((r for r in self._resources if r.name == crd.name), None)
        if resource:
            found, unseen = await scan(self._api, [resource], None, insist=True)
            self._add([slim(obj) for obj in found])
            self._unseen.update(unseen)
            reason = unseen[0].reason if unseen else ""
        else:
            whole = await self._api.find(await self._api.resource(crd.kind), None, crd.name)
            stores = whole and condition(whole, "Established").get("status") == "True"
            reason = "the cluster serves them in no version" if stores else ""
        if reason:
            detail = f"it takes any {crd.name} that exist, which finis cannot list: {reason}"
            self.unread.append(Unread(crd.ref, crd.uid, "cascade", detail))

    def _volumes(self, doomed: Sequence[Object]) -> Iterator[tuple[Object, Ref]]:
        for claim in filter(storage.is_claim, doomed):
            body = self.graph.bodies.get(claim.uid)
            if ref := body and storage.volume_of(body):
                yield claim, ref

    def _listed(self, doomed: Sequence[Object]) -> Iterator[tuple[Object, Ref]]:
        for obj in doomed:
            applied = self.graph.inventories.get(obj.uid)
            for item in applied.items if applied and applied.prunes else ():
                version = f"{item.group}/{item.version}".lstrip("/")
                resource = self._reader.resource(item.group, item.kind)
                namespace = item.namespace
                if resource:
                    namespace = (namespace or obj.namespace) if resource.namespaced else None
                yield obj, Ref(version, item.kind, namespace, item.name)

    async def _applied(self, doomed: Sequence[Object]) -> None:
        inventories = self.graph.inventories
        deployers = [
            obj for obj in doomed if obj.uid in inventories and self._is_new(f"+{obj.uid}")
        ]
        local = [
            o for o in deployers if inventories[o.uid].prunes and not inventories[o.uid].remote
        ]
        await self._reader.read((ref for _, ref in self._listed(local)), metadata_only=True)
        labels = {label_of(tag) for obj in local for tag in inventories[obj.uid].tags}
        # A search of the whole cluster keeps all that is tagged, but for the instance label.
        selectors = labels & {INSTANCE}
        rest = labels - selectors
        if rest and None not in self._searched:
            if len(rest) == 1 and None not in rest:
                selectors |= rest
            else:
                self._add(await self._finder.around({None}))
                self._searched.add(None)
        for selector in filter(None, selectors):
            if self._is_new(selector):
                found, unseen = await self._finder.scan(Scope(None, selector=selector))
                self._add(found)
                self._unseen.update(unseen)

    def _unreadable(self, doomed: Sequence[Object]) -> Iterator[Unread]:
        denied = self._reader.denied

        def is_denied(ref: Ref) -> bool:
            return (ref.api_version.rpartition("/")[0], ref.kind, ref.namespace, ref.name) in denied

        for obj in doomed:
            for entry in self._finder.unlisted.get(obj.name, ()) if obj in NAMESPACES else ():
                if entry.resource in _IF_UNLISTED:
                    yield Unread(obj.ref, obj.uid, *_IF_UNLISTED[entry.resource])
            applied = self.graph.inventories.get(obj.uid)
            # A release need have no inventory, and its labels are out of sight.
            if applied and applied.remote and applied.prunes and not applied.items:
                for name in (tag.name for tag in applied.tags if tag.tool == HELM):
                    detail = f"its cleanup uninstalls the Helm release {name}, in another cluster"
                    yield Unread(obj.ref, obj.uid, "outside", detail)
        for claim, ref in self._volumes(doomed):
            if is_denied(ref):
                detail = "its data may be destroyed: finis may not read its policy"
                yield Unread(ref, claim.uid, "data", detail)
        for deployer, ref in self._listed(doomed):
            if self.graph.inventories[deployer.uid].remote:
                detail = "the cleanup of what deployed it deletes it, in another cluster"
                yield Unread(ref, deployer.uid, "outside", detail)
            elif is_denied(ref) and not self.graph.at(ref):
                detail = "the cleanup of what deployed it deletes it; finis may not read it"
                yield Unread(ref, deployer.uid, "outside", detail)

    def _guesses(self, obj: Object) -> Iterator[Ref]:
        """The custom objects that its references may mean. Those may name something that goes."""
        for reference in self.graph.references.get(obj.uid, ()):
            key = (reference._replace(name="", namespace=None), obj.kind)
            if key not in self._fitting:
                custom = (r.kind for r in self._resources if is_custom(r.kind))
                self._fitting[key] = [kind for kind in custom if reference.fit(kind, obj.kind) == 2]
            for kind in self._fitting[key]:
                yield Ref(kind.api_version, kind.kind, reference.namespace, reference.name)

    async def _hooks(self, doomed: Sequence[Object]) -> None:
        graph, crd = self.graph, kinds.CustomResourceDefinition
        await each(HOOK_KINDS, self._reader.read_all)
        # Only a kind with several versions can have a converter.
        converted = [
            Ref(crd.api_version, crd.kind, None, resource.name)
            for resource in self._resources
            if is_custom(kind := resource.kind)
            and len(await self._api.discovery.versions(kind.group, kind.kind)) > 1
        ]
        unseen = set(self._reader.unseen)
        await self._reader.read(converted if any(obj in SERVICES for obj in doomed) else ())
        namespaces = {obj.namespace for obj in doomed if obj in WORKLOADS}
        services = [
            Ref("v1", "Service", reference.namespace, reference.name)
            for uid, references in graph.references.items()
            if graph.objects[uid] in HOOKS or graph.objects[uid] in CRDS
            for reference in references
            if reference.field == "service" and reference.namespace in namespaces
        ]
        served = {ref.namespace for ref in services}
        workloads = [obj.ref for obj in doomed if obj in WORKLOADS and obj.namespace in served]
        await self._reader.read([*services, *workloads])
        # These only sharpen what is shown, and few users may read them.
        self._reader.unseen = unseen


def _has_effects(obj: Object) -> bool:
    stores = storage.is_claim(obj) or storage.is_volume(obj)
    return stores or obj in SERVICES or bool(foreign_finalizers(obj))
