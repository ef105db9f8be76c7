"""What a delete costs beyond the objects that were named."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple, TypeAlias

from finis._base.builtin import foreign_finalizers
from finis._base.objects import Object, Ref
from finis._deletion.rules.controllers import Controllers
from finis._deletion.rules.reach import Link, Reach
from finis._graph import storage
from finis._graph.fields import dig, entries
from finis._graph.graph import (
    CRDS,
    GATEWAYS,
    HOOKS,
    SERVICES,
    Graph,
    is_load_balancer,
    strict_webhooks,
)

Effect: TypeAlias = Literal["data", "address", "cascade", "outside", "kept", "stranded"]


@dataclass(frozen=True, slots=True)
class Impact:
    """One effect of a delete on one object.

    `via` is the object whose deletion brings it about, or None for a named object. `consent` is
    true where finis does not go on without it.
    """

    object: Ref
    effect: Effect
    via: Ref | None
    detail: str
    consent: bool = False

    def __str__(self) -> str:
        return f"{self.object} ({self.effect}: {self.detail})"

    def to_json(self) -> dict[str, Any]:
        """The entry as `finis delete --dry-run -o json` prints it."""
        return {
            "object": self.object.to_json(),
            "effect": self.effect,
            "via": self.via and self.via.to_json(),
            "detail": self.detail,
            "consent": self.consent,
        }


class Stranded(NamedTuple):
    """An object that stays, while the workload that releases its finalizer goes."""

    object: Object
    finalizer: str
    workload: Object


class Unread(NamedTuple):
    """What goes by way of the object `by`, as far as finis can tell without being able to look."""

    object: Ref
    by: str
    effect: Effect
    detail: str


_DETAILS = {
    "owner": "its owner is deleted",
    "namespace": "its namespace is deleted",
    "crd": "its CRD is deleted, and the input does not name it",
    "volume": "its claim is deleted",
    "child": "the cleanup of the object that it was made for deletes it",
    "cleanup": "the cleanup of what deployed it deletes it",
}


def impact(reach: Reach, kept: Mapping[str, tuple[Object, str]]) -> Iterator[Impact]:
    """`kept` has the objects that the input reached and that are marked to stay, with the mark."""
    for uid, obj in reach.doomed.items():
        link = reach.links.get(uid)
        via = _via(reach, link)
        losses = list(_losses(reach, obj, via))
        yield from losses
        if not link:
            continue
        detail, ours = _DETAILS[link.how], not reach.is_under_way(uid)
        if uid in kept:
            yield Impact(obj.ref, "kept", via, f"marked {kept[uid][1]}, but {detail}", ours)
        if link.outside:
            yield Impact(obj.ref, "outside", via, detail, ours)
        elif link.how == "crd" or not (losses or uid in kept):
            yield Impact(obj.ref, "cascade", via, detail, ours and link.how == "crd")
    for uid, (obj, mark) in kept.items():
        if uid not in reach.doomed:
            yield Impact(obj.ref, "kept", None, f"left alone: it is marked {mark}")


def unread_impact(reach: Reach, unread: Unread) -> Impact:
    consent = unread.effect in ("cascade", "outside") and not reach.is_under_way(unread.by)
    via = reach.doomed[unread.by].ref
    return Impact(unread.object, unread.effect, via, unread.detail, consent)


def is_unnamed_data(reach: Reach, entry: Impact) -> bool:
    """Whether data is destroyed though neither its claim nor its volume was named."""
    uids = {entry.object.uid, entry.via and entry.via.uid}
    source = (entry.via or entry.object).uid or ""
    return entry.effect == "data" and not (uids & reach.named or reach.is_under_way(source))


def stranded(reach: Reach, controllers: Controllers) -> Iterator[Stranded]:
    for (uid, finalizer), found in controllers.releasers.items():
        suspects = found.candidates
        if uid not in reach.doomed and suspects and all(w.uid in reach.doomed for w in suspects):
            yield Stranded(reach.graph.objects[uid], finalizer, reach.doomed[suspects[0].uid])


def stranded_impact(one: Stranded) -> Impact:
    detail = f"it stays, and its controller goes: nothing will release {one.finalizer}"
    return Impact(one.object.ref, "stranded", one.workload.ref, detail)


def unserved_hooks(reach: Reach) -> Iterator[Impact]:
    """The webhooks, APIServices and converters that stay while their server goes."""
    graph = reach.graph
    for uid in graph.references.keys() - reach.doomed.keys():
        hook = graph.objects[uid]
        for service in _services(graph, hook) if hook in HOOKS or hook in CRDS else ():
            servers = (service, *graph.behind(service))
            if lost := next((obj for obj in servers if obj.uid in reach.doomed), None):
                detail = "it stays, and its server goes: the requests that it handles will fail"
                yield Impact(hook.ref, "stranded", lost.ref, detail)
                break


def _services(graph: Graph, hook: Object) -> list[Object]:
    found = [obj for obj in graph.referred(hook) if obj in SERVICES]
    body = graph.bodies.get(hook.uid)
    if not (body and entries(body, "webhooks")):
        return found
    strict = [dig(webhook, "clientConfig", "service") for webhook in strict_webhooks(body)]
    places = {(service["namespace"], service["name"]) for service in strict if service}
    return [obj for obj in found if (obj.namespace, obj.name) in places]


def _via(reach: Reach, link: Link | None) -> Ref | None:
    taker = reach.doomed.get(link.by) if link else None
    return taker.ref if taker else None


def _losses(reach: Reach, obj: Object, via: Ref | None) -> Iterator[Impact]:
    graph = reach.graph
    body = graph.bodies.get(obj.uid)
    if not body:
        return
    ingress = (
        *entries(body, "status", "loadBalancer", "ingress"),
        *entries(body, "status", "addresses"),
    )
    # Without a finalizer it only repeats the address of its controller's own Service.
    if is_load_balancer(body) or (obj in GATEWAYS and ingress and foreign_finalizers(obj)):
        addresses = ", ".join(
            str(e.get("hostname") or e.get("ip") or e.get("value")) for e in ingress
        )
        detail = f"its load balancer's address {addresses + ' ' * bool(addresses)}is given up"
        yield Impact(obj.ref, "address", via, detail)
    elif storage.is_volume(obj) and storage.policy(body) == "Delete":
        size = dig(body, "spec", "capacity", "storage")
        detail = f"its data{f' ({size})' * bool(size)} is destroyed: the policy is Delete"
        yield Impact(obj.ref, "data", via, detail)
    elif (volume := graph.volume(obj)) and storage.policy(graph.bodies[volume.uid]) == "Recycle":
        yield Impact(volume.ref, "data", obj.ref, "its data is wiped: the policy is Recycle")
