"""What still uses an object: by naming it in a spec, through `ctx.hold`, or by an address."""

from __future__ import annotations

import re
from ipaddress import ip_address, ip_network

import msgspec

from finis import kinds, names
from finis._base import builtin
from finis._base.groups import is_custom
from finis._base.kind import Kind
from finis._base.objects import Object
from finis._diagnosis.result import Blocker
from finis._diagnosis.rules import remedies
from finis._diagnosis.rules.step import Step, combine
from finis._graph import managers
from finis._graph.fields import dig, is_a
from finis._graph.inquiry import Get, Inquiry, Listing, Scan, each
from finis._graph.references import Reference

_ATTACHMENT = Kind("storage.k8s.io/v1", "VolumeAttachment")
# How a finalizer says that it keeps an object for its users, and runs no cleanup.
_PROTECTS = re.compile(r"in-?use|used-by|protection|exists|referenced|dependents", re.IGNORECASE)
# These last only while a copy of the object is being made.
_WHILE_COPIED = ("as-source-protection", "cloning-protection")
_BUILT_IN_USERS = (kinds.PersistentVolumeClaim, kinds.PersistentVolume, kinds.Ingress, kinds.Pod)


class _Holds(msgspec.Struct):
    uid: str
    values: dict[str, object]


def used_by(
    inquiry: Inquiry, user: Object, finalizer: str, detail: str, purpose: str, risk: str = ""
) -> Step:
    """A user that is on its way out is a link, and any other is the root.

    Without a `risk`, finis cannot tell what deleting the user destroys, and `purpose` is advice.
    """
    if user.deleting:
        return Step(links=(user,))
    if user.namespace:
        namespace = inquiry.peek(Get(kinds.Namespace, None, user.namespace)).one
        if namespace and namespace.deleting:
            return Step(links=(user,))
    advice = [] if risk else [purpose]
    if owner := user.controller:
        advice += [
            f"It belongs to {owner.kind} {owner.name}, which may replace it: stop that first."
        ]
    offered = (remedies.delete(inquiry.evidence, user.ref, purpose, risk),) if risk else ()
    return Step(
        (Blocker(user.ref, "in-use", finalizer, (), detail, None, (), offered, " ".join(advice)),)
    )


def protected_for(inquiry: Inquiry, obj: Object, finalizer: str) -> Step:
    """The users that this finalizer keeps the object for, if it is one of that sort."""
    if finalizer.startswith(names.HOLD_FINALIZER):
        return _holders(inquiry, obj, finalizer)
    if is_a(obj, kinds.PersistentVolume):
        return _attachments(inquiry, obj, finalizer)
    # A snapshot and its content name each other, and only the content waits for the other.
    if not _PROTECTS.search(finalizer) or finalizer.endswith("snapshot-bound-protection"):
        return Step()
    custom = [kind for kind in inquiry.once(_listable) if is_custom(kind)]
    found = referrers(inquiry, obj, (*custom, *_BUILT_IN_USERS), everywhere=True)
    if finalizer.endswith(_WHILE_COPIED):
        found = [(user, field) for user, field in found if _is_being_copied(user)]

    def user(pair: tuple[Object, str]) -> Step:
        detail = f"its {pair[1]} names {obj}, and nobody has deleted it"
        advice = "Have it use another, or delete it if it is no longer wanted."
        if finalizer.endswith(_WHILE_COPIED):
            detail = f"it is a copy of {obj} that is not ready yet"
            advice = "Wait for the copy, or see in its Events why it fails and delete it."
        return used_by(inquiry, pair[0], finalizer, detail, advice)

    return combine(*each(user, found))


def _is_being_copied(user: Object) -> bool:
    if is_a(user, kinds.PersistentVolumeClaim):
        return dig(user, "status", "phase") in (None, "Pending")
    return user.kind.kind == "VolumeSnapshot" and dig(user, "status", "readyToUse") is not True


def related_referrers(
    inquiry: Inquiry, obj: Object, among: tuple[Kind, ...] | None
) -> list[Object]:
    """The objects of the same project that name this one, other than its owners and dependents."""
    if not is_custom(obj.kind):
        return []
    family = inquiry.once(_family, managers.organisation(obj.kind.group), among)
    owners = {owner.uid for owner in obj.owners}
    return [
        user
        for user, _ in referrers(inquiry, obj, family, everywhere=False)
        if user.uid not in owners and all(owner.uid != obj.uid for owner in user.owners)
    ]


def referrers(
    inquiry: Inquiry, obj: Object, among: tuple[Kind, ...], *, everywhere: bool
) -> list[tuple[Object, str]]:
    """Each object of these kinds that names `obj`, and in which field."""
    places = dict.fromkeys((None, obj.namespace) if everywhere else (obj.namespace,))
    found: dict[str, tuple[Object, str]] = {}
    for place in places:
        index, whole = inquiry.once(_references, among, place)
        for user, reference in index.get(obj.name, ()):
            near = obj.namespace in (None, reference.namespace)
            if near and user.uid != obj.uid and reference.fit(obj.kind, user.kind) == 2:
                found.setdefault(user.uid, (user, reference.field))
        if whole:
            break
    # A record of a use, such as a ProviderConfigUsage, goes with the user that owns it.
    return [
        (user, field)
        for user, field in found.values()
        if not (user.controller and user.controller.uid in found)
    ]


def _listable(inquiry: Inquiry) -> tuple[Kind, ...]:
    preferred = (versions[0] for versions in inquiry.evidence.served.values())
    return tuple(r.kind for r in preferred if not r.verbs or {"list", "delete"} <= r.verbs)


def _family(
    inquiry: Inquiry, organisation: str, among: tuple[Kind, ...] | None
) -> tuple[Kind, ...]:
    kinds_ = inquiry.once(_listable) if among is None else among
    return tuple(kind for kind in kinds_ if managers.organisation(kind.group) == organisation)


def _references(
    inquiry: Inquiry, among: tuple[Kind, ...], namespace: str | None
) -> tuple[dict[str, list[tuple[Object, Reference]]], bool]:
    """By the name that they give; and whether every kind could be read."""
    questions = [
        Listing(kind, namespace if versions[0].namespaced else None, referrers=True)
        for kind in among
        if (versions := inquiry.evidence.versions(kind))
    ]
    answers = each(inquiry.peek, questions)
    index: dict[str, list[tuple[Object, Reference]]] = {}
    for user in (user for answer in answers for user in answer.objects):
        for reference in (Reference(*fields) for fields in dig(user, "references")):
            index.setdefault(reference.name, []).append((user, reference))
    return index, not any(answer.unseen for answer in answers)


def _attachments(inquiry: Inquiry, volume: Object, finalizer: str) -> Step:
    """Neither the attacher nor the provisioner lets go of a volume that is attached."""
    if not finalizer.startswith(("external-attacher/", builtin.CSI_RECLAIM)):
        return Step()
    words = (
        f"it still attaches {volume} to a node",
        "Have the driver detach the disk",
        "A Pod that still has the disk mounted loses it.",
    )
    found = referrers(inquiry, volume, (_ATTACHMENT,), everywhere=True)
    return combine(*each(lambda pair: used_by(inquiry, pair[0], finalizer, *words), found))


def _holders(inquiry: Inquiry, obj: Object, finalizer: str) -> Step:
    annotation = names.HOLDS_ANNOTATION + finalizer.removeprefix(names.HOLD_FINALIZER)
    found = {
        holder.uid: holder
        for index in each(
            lambda place: inquiry.once(_holds, annotation, place), {obj.namespace, None}
        )
        for holder in index.get(obj.uid, ())
    }
    detail = f"its cleanup will need {obj}, and nobody has deleted it"
    advice = "Have it use another, or delete it if it is no longer wanted."
    return combine(*each(lambda h: used_by(inquiry, h, finalizer, detail, advice), found.values()))


def _holds(inquiry: Inquiry, annotation: str, namespace: str | None) -> dict[str, list[Object]]:
    index: dict[str, list[Object]] = {}
    for holder in inquiry.peek(Scan(namespace)).objects:
        try:
            record = msgspec.json.decode(holder.annotations.get(annotation, ""), type=_Holds)
        except msgspec.DecodeError:
            continue
        for uid in record.values if record.uid == holder.uid else ():
            index.setdefault(uid, []).append(holder)
    return index


def addresses(inquiry: Inquiry, cidr: Object) -> Step:
    """A ServiceCIDR waits for each address in its range that no other range covers."""
    questions = Listing(cidr.kind), Listing(Kind(cidr.kind.api_version, "IPAddress"))
    ranges, taken = (answer.objects for answer in each(inquiry.ask, questions))
    ours = [ip_network(n, False) for r in ranges if r.uid == cidr.uid for n in r.spec["cidrs"]]
    others = [ip_network(n, False) for r in ranges if not r.deleting for n in r.spec["cidrs"]]

    def user(record: Object) -> Step:
        address = ip_address(record.name)
        if not any(address in net for net in ours) or any(address in net for net in others):
            return Step()
        parent = dig(record, "spec", "parentRef") or {}
        if parent.get("resource") != "services":
            return Step()
        service = inquiry.ask(Get(kinds.Service, parent.get("namespace"), parent["name"])).one
        detail = f"it has the address {address}, which lies in {cidr} alone"
        advice = "Create the Service anew with an address in another range, or delete it."
        return used_by(inquiry, service or record, builtin.SERVICE_CIDR, detail, advice)

    return combine(*each(user, taken))
