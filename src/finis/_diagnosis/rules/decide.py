"""From objects to their root causes: follow what each waits for, and keep only where that ends."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace

from finis import kinds
from finis._base import builtin
from finis._base.groups import is_custom
from finis._base.kind import Kind
from finis._base.objects import Object, Ref, view
from finis._base.resource import Unseen
from finis._diagnosis.result import Blocker, Diagnosis, Remedy
from finis._diagnosis.rules import admission, contents, conversion, overdue, remedies, waits
from finis._diagnosis.rules.forecast import forecast
from finis._diagnosis.rules.step import Refusal, Step
from finis._graph.cycles import cycles
from finis._graph.inquiry import Evidence, Get, Inquiry, Missing, Question, each

_MOST_NOTES = 6


def decide(evidence: Evidence, targets: Sequence[Object | Ref]) -> list[Diagnosis]:
    """A diagnosis for each target. Raises `Missing` until the evidence suffices.

    An `Object` is taken as it is, and a `Ref` is looked up.
    """
    return each(lambda target: Inquiry(evidence).once(_diagnose, target), targets)


def _diagnose(inquiry: Inquiry, target: Object | Ref) -> Diagnosis:
    if isinstance(target, Object):
        return _found(inquiry, target)
    kind = Kind(target.api_version, target.kind)
    absent = Diagnosis(target._replace(uid=None), False, exists=False)
    versions = [resource.kind for resource in inquiry.evidence.versions(kind)]
    if not versions:
        down = contents.unavailable_apis(inquiry, kind.group)
        return _unread(inquiry, target, down) if down.waits else absent
    question = Get(kind if kind in versions else versions[0], target.namespace, target.name)
    answer = conversion.read(inquiry, question)
    if answer.one:
        return _found(inquiry, answer.one) if target.uid in (None, answer.one.uid) else absent
    if not answer.unseen:
        return absent
    inquiry.note_unseen(answer.unseen)
    if conversion.is_conversion_failure(answer.failure):
        return _unread(inquiry, target, conversion.blocked(inquiry, kind, answer.failure))
    if kind == kinds.Namespace:
        # A Role in a namespace seldom covers the Namespace itself, but shows what is stuck in it.
        inside = contents.namespace_contents(inquiry, target.name, None)
        return _unread(inquiry, target, Step(links=tuple(o for o in inside.links if o.deleting)))
    return _unread(inquiry, target, Step())


def _found(inquiry: Inquiry, obj: Object) -> Diagnosis:
    real = _behind(inquiry, obj)
    first = _step(inquiry, real) if obj.deleting else forecast(inquiry, real)
    blockers, notes = _roots(inquiry, real.ref, real, first)
    age = contents.age(inquiry, obj) if obj.deleting else None
    return Diagnosis(obj.ref, bool(obj.deleting), blockers, _unseen(inquiry), True, age, notes)


def _behind(inquiry: Inquiry, obj: Object) -> Object:
    """An API may show a Namespace as a kind of its own, with its UID, as OpenShift's Project."""
    if obj.namespace or not is_custom(obj.kind) or not inquiry.evidence.versions(kinds.Namespace):
        return obj
    answer = inquiry.peek(Get(kinds.Namespace, None, obj.name))
    if answer.unseen and obj.labels.get("kubernetes.io/metadata.name") == obj.name:
        return view(obj, kinds.Namespace)
    return answer.one if answer.one and answer.one.uid == obj.uid else obj


def _unread(inquiry: Inquiry, ref: Ref, first: Step) -> Diagnosis:
    blockers, notes = _roots(inquiry, ref, None, first)
    # Only a caller who has seen the object, and deleted it, knows its UID.
    return Diagnosis(ref, ref.uid is not None, blockers, _unseen(inquiry), None, None, notes)


def _unseen(inquiry: Inquiry) -> tuple[Unseen, ...]:
    by_resource: dict[str, Unseen] = {}
    for entry in inquiry.unseen:
        by_resource.setdefault(entry.resource, entry)
    return tuple(sorted(by_resource.values()))


def _step(inquiry: Inquiry, obj: Object) -> Step:
    # One object may turn up in several answers, and all who wait for it should hear the same.
    return inquiry.once(waits.step, inquiry.evidence.first_seen.setdefault(obj.uid, obj))


def _roots(
    inquiry: Inquiry, start: Ref, obj: Object | None, first: Step
) -> tuple[tuple[Blocker, ...], tuple[str, ...]]:
    """Breadth first, so that each root is reached by its shortest path, and never by recursion."""
    origin = start.uid or ""
    steps = {origin: first}
    objects = {origin: obj} if obj else {}
    parents: dict[str, str] = {}
    missing: list[Question] = []
    queue = [origin]
    for uid in queue:
        for link in (*steps[uid].links, *steps[uid].leads):
            if link.uid not in steps:
                try:
                    steps[link.uid] = _step(inquiry, link)
                except Missing as more:
                    missing += more.questions
                    steps[link.uid] = Step()
                objects[link.uid], parents[link.uid] = link, uid
                queue.append(link.uid)
    if missing:
        raise Missing(missing)
    steps |= overdue.unexplained(inquiry, origin, objects, steps)
    steps |= _with_precautions(inquiry, steps)

    def placed(blocker: Blocker, uid: str) -> Blocker:
        path = []
        while uid != origin:
            path.append(objects[uid].ref)
            uid = parents[uid]
        links = [ref for ref in (*reversed(path), *blocker.path) if ref.uid != blocker.object.uid]
        return replace(blocker, path=tuple(links)) if path else blocker

    found = [placed(blocker, uid) for uid, step in steps.items() for blocker in step.blockers]
    refusals = [(refusal, uid) for uid, step in steps.items() for refusal in step.refusals]
    edges = {uid: [link.uid for link in step.links] for uid, step in steps.items()}
    for members in _cycles(edges) if first.links or first.leads else ():
        blockers, refused = _cycle(inquiry, [objects[uid] for uid in members], edges)
        found += map(placed, blockers, members)
        refusals += [(refusal, refusal.subject.uid) for refusal in refused]
    gates: dict[Ref, list[Refusal]] = {}
    for refusal, uid in refusals:
        blocker = refusal.blocker
        if refusal.subject.uid != uid and not blocker.path:
            blocker = replace(blocker, path=(refusal.subject.ref,))
        gates.setdefault(blocker.object, []).append(refusal._replace(blocker=placed(blocker, uid)))
    for alike in gates.values():
        # A precaution is among the blocker's remedies already, and stays ahead of the rest.
        ways = [r for refusal in alike for r in refusal.blocker.remedies if r.precaution]
        ways += remedies.get_past(inquiry.evidence, alike)
        found.append(replace(alike[0].blocker, remedies=tuple(dict.fromkeys(ways))))
    notes = list(dict.fromkeys(note for step in steps.values() for note in step.notes))
    return _distinct(found), tuple(notes[:_MOST_NOTES])


def _with_precautions(inquiry: Inquiry, steps: Mapping[str, Step]) -> dict[str, Step]:
    """Where ending a wait would destroy a volume, the first remedy keeps it."""
    kept: dict[str, dict[Remedy, None]] = {}
    for start in (uid for uid, step in steps.items() if step.volumes):
        keep = dict.fromkeys(
            remedies.keep_volume(inquiry.evidence, v.ref) for v in steps[start].volumes
        )
        queue, seen = [start], {start}
        for uid in queue:
            kept.setdefault(uid, {}).update(keep)
            onward = {obj.uid for obj in (*steps[uid].links, *steps[uid].leads)} - seen
            seen |= onward
            queue += onward

    def careful(step: Step, keep: Iterable[Remedy]) -> Step:
        first = remedies.merged(keep)

        def after(blocker: Blocker) -> Blocker:
            return replace(blocker, remedies=(*first, *blocker.remedies))

        return step._replace(
            blockers=tuple(after(b) if b.remedies else b for b in step.blockers),
            refusals=tuple(r._replace(blocker=after(r.blocker)) for r in step.refusals),
        )

    return {uid: careful(steps[uid], keep) for uid, keep in kept.items() if steps[uid].waits}


def _cycle(
    inquiry: Inquiry, members: list[Object], edges: Mapping[str, Sequence[str]]
) -> tuple[list[Blocker], tuple[Refusal, ...]]:
    """A blocker for each member, all with the one remedy that opens the ring."""
    inside = {member.uid: member for member in members}
    breaks = [
        (member, ref.uid)
        for member in sorted(members, key=lambda member: member.uid)
        for ref in member.owners
        if ref.block_owner_deletion and ref.uid in inside and member.uid in edges[ref.uid]
    ]
    offered = tuple(remedies.unblock(inquiry.evidence, *edge) for edge in breaks[:1])
    blockers = []
    for member in members:
        awaited = next(inside[uid] for uid in edges[member.uid] if uid in inside)
        detail = f"it waits for {awaited}, which in the end waits for it"
        if awaited is member:
            detail = "it owns itself, and so waits for itself"
        finalizer = builtin.FOREGROUND if builtin.FOREGROUND in member.finalizers else None
        blockers.append(
            Blocker(member.ref, "ownership-cycle", finalizer, detail=detail, remedies=offered)
        )
    refused = admission.refusals(inquiry, breaks[0][0], "disown") if breaks else Step()
    return blockers, refused.refusals


def _cycles(edges: Mapping[str, Sequence[str]]) -> list[list[str]]:
    """The rings of objects that wait for one another or themselves, in the order of `edges`."""
    order = {uid: index for index, uid in enumerate(edges)}
    rings = [sorted(ring, key=order.__getitem__) for ring in cycles(edges)]
    inside = {uid for ring in rings for uid in ring}
    return rings + [[uid] for uid in edges if uid in edges[uid] and uid not in inside]


def _distinct(blockers: list[Blocker]) -> tuple[Blocker, ...]:
    """Each root once, with remedies that cover every way in which it was reached."""
    if len(blockers) < 2:
        return tuple(blockers)
    same: dict[tuple[str, ...], list[Blocker]] = {}
    for blocker in blockers:
        ref = blocker.object
        finalizer = blocker.finalizer if blocker.cause == "finalizer" else None
        key = (
            blocker.cause,
            finalizer or "",
            ref.kind,
            ref.namespace or "",
            ref.name,
            ref.uid or "",
        )
        same.setdefault(key, []).append(blocker)
    return tuple(
        replace(found[0], remedies=remedies.merged(r for b in found for r in b.remedies))
        if found[1:]
        else found[0]
        for _, found in sorted(same.items())
    )
