"""A deletion that should have finished by now, and that no rule explains."""

from __future__ import annotations

from collections.abc import Mapping
from datetime import timedelta

from finis import kinds
from finis._base.known_finalizers import known_finalizer
from finis._base.objects import Object
from finis._base.text import duration, some_of
from finis._diagnosis.result import Blocker, Said
from finis._diagnosis.rules import admission, contents, conversion, remedies
from finis._diagnosis.rules.reports import said
from finis._diagnosis.rules.step import Step
from finis._graph.fields import entries, is_a
from finis._graph.inquiry import Get, Inquiry, each

# Kubernetes' controllers resync within this time, unless failures have made them back off.
OVERDUE = timedelta(minutes=1)


def unexplained(
    inquiry: Inquiry, origin: str, objects: Mapping[str, Object], steps: Mapping[str, Step]
) -> dict[str, Step]:
    """New steps, by UID, for the objects at which an overdue wait ends without a cause."""
    ends = [obj for uid, obj in objects.items() if obj.deleting and not steps[uid].waits]
    explained = any(step.blockers or step.refusals for step in steps.values())
    left = [obj for uid, obj in objects.items() if not obj.deleting and uid != origin]
    start = objects.get(origin)
    if not explained and start and start.deleting and not ends and left:
        ends = [start]
    late = [obj for obj in ends if _is_overdue(inquiry, obj, left)]
    blockers = each(lambda obj: _blocker(inquiry, obj, left if obj is start else []), late)
    return {
        obj.uid: steps[obj.uid]._replace(blockers=(blocker,))
        for obj, blocker in zip(late, blockers, strict=True)
    }


def _is_overdue(inquiry: Inquiry, obj: Object, left: list[Object]) -> bool:
    # A Pod's timestamp is the end of its grace period.
    if obj.deleting and inquiry.now - obj.deleting >= OVERDUE:
        return True
    error = inquiry.once(contents.content_failure, obj.name) if is_a(obj, kinds.Namespace) else ""
    # Those errors have been checked, and are not borne out: the condition is stale.
    stale = admission.refused_by(error) or conversion.is_conversion_failure(error)
    return bool(error and left and not stale and "(re)initializing" not in error)


def _blocker(inquiry: Inquiry, obj: Object, left: list[Object]) -> Blocker:
    heard = said(inquiry, obj)
    checked = [
        f"{known.waits_for} ({finalizer})" if known else finalizer
        for finalizer in obj.finalizers
        for known in (known_finalizer(finalizer, obj.kind.kind),)
    ]
    found = f"none of what it waits for: {some_of(checked, 3)}" if checked else "no finalizer"
    if is_a(obj, kinds.Namespace):
        found = f"that nothing has deleted {some_of(left, 3)}" if left else "nothing left in it"
        found += ", and that every API answers"
        whole = inquiry.peek(Get(kinds.Namespace, None, obj.name)).one
        heard += tuple(
            Said(f"condition {entry['type']}", entry.get("reason", ""), entry.get("message", ""))
            for entry in entries(whole, "status", "conditions")
            if entry.get("status") == "True"
        )
    since = duration(contents.age(inquiry, obj))
    return Blocker(
        obj.ref,
        "unexplained",
        detail=f"it is still there after {since}. finis found {found}; "
        "and no webhook, policy or conversion that would refuse you the write",
        said=heard,
        advice="If you have just fixed something, ask again in a minute. Otherwise look for it in "
        "the log of kube-controller-manager.",
        remedies=(remedies.retry(inquiry.evidence, obj.ref),),
    )
