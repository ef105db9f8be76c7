"""A finalizer that is not Kubernetes' own: who releases it, and why that has not happened."""

from __future__ import annotations

from dataclasses import replace
from functools import partial

from finis import kinds, names
from finis._base import builtin
from finis._base.kind import Kind
from finis._base.known_finalizers import known_finalizer
from finis._base.objects import Object
from finis._base.text import some_of
from finis._diagnosis.result import Blocker, Remedy, Said, awaits_release
from finis._diagnosis.rules import admission, cleanups, conversion, owner, remedies, users
from finis._diagnosis.rules.drains import drain
from finis._diagnosis.rules.pauses import pauses
from finis._diagnosis.rules.reports import said, sources
from finis._diagnosis.rules.step import Step, combine
from finis._graph import managers
from finis._graph.inquiry import Get, Inquiry, each

_SHOWN = 3


def release(
    inquiry: Inquiry, obj: Object, finalizer: str, version: str | None, *, insist: bool = False
) -> Step:
    """What keeps a controller that uses this API version from taking its finalizer off."""
    unread = conversion.failing(inquiry, Get(obj.kind, obj.namespace, obj.name), version)
    if unread.waits:
        return unread
    return admission.refusals(inquiry, obj, "release", finalizer, insist=insist)


def step(inquiry: Inquiry, obj: Object, finalizer: str) -> Step:
    version = managers.author(obj, finalizer).version
    refused = release(inquiry, obj, finalizer, version)
    if _stops_everyone(refused):
        return refused
    questions = sources(obj)
    inquiry.need(*questions)
    verdict = owner.verdict(inquiry, obj, finalizer)
    heard = said(inquiry, obj)
    if any(admission.is_invalid(entry.message) for entry in heard):
        refused = release(inquiry, obj, finalizer, version, insist=True)
        if _stops_everyone(refused):
            return refused
    alive = verdict.owner.state == "alive"
    notes = refused.notes
    if refused.refusals:
        # The dry run was ours. A webhook may well let the finalizer's own controller through.
        if not alive or any(admission.refused_by(entry.message) for entry in heard):
            return refused
        gate = refused.refusals[0].blocker.object
        notes += (f"{gate} would not let you remove {finalizer}; it may let its controller.",)
    whole = inquiry.peek(questions[1]).one if questions[1:] else None
    whole = whole if whole and whole.uid == obj.uid else None

    parents = cleanups.parents(inquiry, obj, finalizer)
    if parents.waits:
        blocker = replace(parents.blockers[0], owner=verdict.owner, said=heard)
        return parents._replace(blockers=(blocker,), notes=notes)
    among = owner.known_kinds(inquiry, verdict)
    # A controller that does not run waits for nothing, whatever may name its object.
    hinted = users.related_referrers(inquiry, obj, among) if alive else []
    rules = (partial(_known, inquiry, obj), partial(_likely, inquiry, obj, whole, among))
    known, likely = each(lambda rule: rule(finalizer), rules)
    facts, fixes = _obstacles(inquiry, whole or obj, verdict)
    onward = combine(known, likely, Step(notes=notes))
    if alive and known.waits and not (facts or fixes or heard):
        return onward
    # While something is known to need the finalizer, taking it off is no remedy.
    if not alive and not (known.waits or likely.blockers):
        orphaned = verdict.owner.state == "gone"
        fixes += (remedies.sweep(inquiry.evidence, obj, finalizer, orphaned=orphaned),)
    found = verdict.owner._replace(evidence=(*verdict.owner.evidence, *facts))
    detail = _detail(obj, finalizer, onward, hinted)
    text = (
        "" if alive and (facts or fixes or onward.waits) else advice(inquiry, obj, verdict, heard)
    )
    blocker = Blocker(obj.ref, "finalizer", finalizer, (), detail, found, heard, fixes, text)
    return combine(Step((blocker,)), onward)


def _stops_everyone(refused: Step) -> bool:
    return bool(refused.blockers) or any(refusal.binds_all for refusal in refused.refusals)


def _known(inquiry: Inquiry, obj: Object, finalizer: str) -> Step:
    """What the finalizer is there to wait for."""
    if finalizer.startswith(names.ONCE_FINALIZER):
        parent = cleanups.owner_of_once(inquiry, obj)
        # An owner that is deleted in the foreground waits for this child in turn, and not for good.
        if parent is None or parent.deleting:
            return Step(leads=(parent,) if parent else ())
        detail = f"{obj} is made only once for it, and stays until its cleanup has run"
        return users.used_by(inquiry, parent, finalizer, detail, "Delete it, and both go.")
    return users.protected_for(inquiry, obj, finalizer)


def _likely(
    inquiry: Inquiry,
    obj: Object,
    whole: Object | None,
    among: tuple[Kind, ...] | None,
    finalizer: str,
) -> Step:
    """What a cleanup has set about removing, and is still there."""
    if finalizer.startswith((names.HOLD_FINALIZER, names.ONCE_FINALIZER)):
        return Step()
    unfinished = Step(leads=tuple(cleanups.unfinished(inquiry, obj, whole, among)))
    return combine(unfinished, drain(inquiry, obj, whole, finalizer))


def _obstacles(
    inquiry: Inquiry, obj: Object, verdict: owner.Verdict
) -> tuple[tuple[str, ...], tuple[Remedy, ...]]:
    """Evidence of what stops the controller, and the remedies for that."""
    facts, fixes = [], []
    if verdict.stopped:
        fixes.append(remedies.scale_up(inquiry.evidence, verdict.stopped.ref))
    if verdict.denied and verdict.workload:
        wide = not obj.namespace or _is_terminating(inquiry, obj.namespace)
        fixes.append(remedies.allow(inquiry.evidence, verdict.denied, obj, cluster_wide=wide))
    for pause in pauses(inquiry, obj):
        where = "" if pause.obj is obj else f" of its owner {pause.obj}"
        facts.append(f"paused: by {pause.by}{where}, so its controller may skip it")
        fixes.append(remedies.resume(inquiry.evidence, pause.obj.ref, pause.undo))
    facts += [
        f"hook: its controller waits until {value or 'someone'} removes the annotation {key}"
        for key, value in obj.annotations.items()
        if ".delete.hook." in key
    ]
    return tuple(facts), tuple(fixes)


def _detail(obj: Object, finalizer: str, onward: Step, hinted: list[Object]) -> str:
    known = known_finalizer(finalizer, obj.kind.kind)
    parts = [f"it waits for {known.waits_for}"] if known else []
    if finalizer in builtin.BUILTIN and (not known or finalizer == builtin.NAMESPACE):
        parts = ["Kubernetes never releases this finalizer from this place"]
    elif finalizer.startswith(names.HOLD_FINALIZER):
        parts = ["it is kept for the cleanup of other objects, and let go when they are gone"]
    if onward.leads:
        parts.append(f"its controller appears to wait for {some_of(onward.leads, _SHOWN)} to go")
    # Many controllers wait for what names their object, but nothing shows that this one does.
    if hinted and not (onward.links or onward.blockers):
        parts.append(f"it is still named by {some_of(hinted, _SHOWN)}")
    return "; ".join(parts) or awaits_release(finalizer)


def advice(
    inquiry: Inquiry, obj: Object, verdict: owner.Verdict, heard: tuple[Said, ...] = ()
) -> str:
    manager = verdict.owner.manager
    name = manager if manager and not managers.is_generic(manager) else "its controller"
    if verdict.owner.state == "alive":
        if any((entry.source, entry.reason) == (manager, "Blocked") for entry in heard):
            return f"Do what {name} said: it is blocked until someone acts."
        return f"Give {name} time, or see what stops it in the log of {verdict.workload or name}."
    if verdict.stopped:
        return ""
    if verdict.workload:
        return f"Get {verdict.workload} running, and it will finish the cleanup."
    if verdict.owner.state == "unknown":
        if verdict.owner.no_workload:
            return f"Unless {name} runs outside the cluster, install it again."
        return f"Find out whether {name} runs, in the cluster or outside it; if not, start it."
    if obj.namespace and _is_terminating(inquiry, obj.namespace):
        return f"Run {name} in another namespace; {obj.namespace} accepts no new objects."
    return f"Run {name} again, and it will finish the cleanup."


def _is_terminating(inquiry: Inquiry, name: str) -> bool:
    namespace = inquiry.peek(Get(kinds.Namespace, None, name)).one
    return bool(namespace and namespace.deleting)
