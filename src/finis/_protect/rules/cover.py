"""What protecting an object has to cover, or why it comes too late."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from finis import kinds
from finis._base.builtin import ORPHAN
from finis._base.errors import Error, NotFound, Refused
from finis._base.groups import is_custom
from finis._base.kind import Kind
from finis._base.objects import Object, Ref
from finis._base.text import printable
from finis._diagnosis.command import Command
from finis._graph.fields import dig, is_a
from finis._graph.inquiry import Get, Inquiry
from finis._graph.protection import POLICY, Protection, Taker, direct_takers, key, reclaimer, takers

_RETAIN = '{"spec":{"persistentVolumeReclaimPolicy":"Retain"}}'
_DISOWN = '{"metadata":{"ownerReferences":null}}'


class Cover(NamedTuple):
    """The entry to store, and the objects whose deletion the API server must then refuse."""

    entry: Protection
    objects: Sequence[Object]
    warnings: Sequence[str]


class Obstacle(NamedTuple):
    """Why an object cannot be protected. With `lost`, the object itself is going or gone."""

    object: Ref
    error: Error
    lost: bool = False


def cover(inquiry: Inquiry, ref: Ref, reason: str) -> Cover | Obstacle:
    """Raises `Missing` until the evidence suffices. `inquiry` must be used for nothing else."""
    obj = inquiry.ask(Get(Kind(ref.api_version, ref.kind), ref.namespace, ref.name)).one
    if not inquiry.unseen and (obj is None or ref.uid not in (None, obj.uid)):
        absent = NotFound(
            f"protect {ref}", code=404, reason="NotFound", message="it does not exist"
        )
        return Obstacle(ref, absent, lost=obj is None)
    above = takers(inquiry, obj) if obj else []
    if obj is None or inquiry.unseen:
        resource, why = next(iter(inquiry.unseen))
        text = f"cannot protect {ref} without reading {resource}, for what would take it along"
        return Obstacle(ref, Error(printable(f"{text}: {why}")))
    if why := beyond_policies(inquiry, obj):
        return Obstacle(ref, Refused(f"cannot protect {ref}: {why}"))
    if doom := _doom(inquiry, obj, frozenset()):
        lines = _too_late(inquiry, obj, doom, above)
        return Obstacle(ref, Refused("\n".join(map(printable, lines))), lost=bool(obj.deleting))
    objects, warnings = [obj], []
    for taker in above:
        why = "it is already being deleted" * bool(taker.object.deleting)
        if why := why or beyond_policies(inquiry, taker.object):
            warnings.append(f"{taker.object} can take {obj} along, and is not guarded: {why}")
        else:
            objects.append(taker.object)
    type_ = inquiry.evidence.versions(obj.kind)[0].name
    guards = tuple(other.ref for other in objects[1:])
    if (claim := reclaimer(obj)) and key(claim) not in map(key, guards) and not claim.uid:
        # It is reserved for a claim that is yet to be made, as an imported disk is.
        guards += (claim, Ref("v1", kinds.Namespace.kind, None, claim.namespace or ""))
    return Cover(Protection(obj.ref, type_, reason, guards), objects, warnings)


def beyond_policies(inquiry: Inquiry, obj: Object) -> str:
    """Why no admission policy can be relied on to refuse this object's deletion, if so."""
    if obj.kind.group == POLICY.group and "AdmissionPolicy" in obj.kind.kind:
        return "the API server applies no policy to policies and their bindings"
    if is_custom(obj.kind):
        name = inquiry.evidence.versions(obj.kind)[0].name
        if not inquiry.ask(Get(kinds.CustomResourceDefinition, None, name)).one:
            return f"an extension API server serves {name}, and need not apply admission policies"
    return ""


def _doom(inquiry: Inquiry, obj: Object, below: frozenset[str]) -> Taker | None:
    """The deletion under way that will end this object, if there is one."""
    if obj.deleting:
        return Taker(obj, "")
    released = is_a(obj, kinds.PersistentVolume) and obj.status.get("phase") == "Released"
    if released and dig(obj, "spec", "persistentVolumeReclaimPolicy") != "Retain":
        return Taker(obj, "")
    owners: list[Taker | None] = []
    for taker, role in direct_takers(inquiry, obj):
        # A volume that is being deleted waits for its claim, so protecting the claim saves both.
        if role == "volume":
            continue
        doom = None if taker.uid in below else _doom(inquiry, taker, below | {obj.uid})
        doom = doom and Taker(doom.object, role if doom.object is taker else doom.role)
        if role == "owner":
            owners.append(None if ORPHAN in taker.finalizers else doom)
        elif doom:
            return doom
    return owners[0] if owners and all(owners) else None


def _too_late(inquiry: Inquiry, obj: Object, doom: Taker, above: Sequence[Taker]) -> list[str]:
    """The refusal, and what can still be saved."""

    def command(verb: str, target: Object, *options: str) -> str:
        evidence = inquiry.evidence
        type_ = evidence.versions(target.kind)[0].name
        words = (*options, *evidence.flags)
        return Command(tuple(verb.split()), type_, (target.name,), target.namespace, words).text()

    subject = "it" if doom.object is obj else f"{doom.object}, which takes it along,"
    lines = [f"cannot protect {obj}: {subject} is already being deleted, and nothing undoes that"]
    if doom.role == "owner":
        disown = command("kubectl patch", obj, "--type=merge", "-p", _DISOWN)
        lines += ["It can still be saved. Take it from its owners, then protect it:", f"  {disown}"]
    volumes = [o for o in (obj, *(t.object for t in above)) if is_a(o, kinds.PersistentVolume)]
    for volume in volumes:
        if dig(volume, "spec", "persistentVolumeReclaimPolicy") == "Retain":
            lines.append(f"The data stays: the reclaim policy of {volume} is Retain.")
        else:
            retain = command("kubectl patch", volume, "-p", _RETAIN)
            lines += ["The data can be saved until its volume is reclaimed:", f"  {retain}"]
    copy = command("kubectl get", obj, "-o", "yaml")
    return [*lines, "Keep a copy to create it again from:", f"  {copy}"]
