"""A live object: whether a delete would be accepted, and what it would wait for."""

from __future__ import annotations

from finis import kinds
from finis._base import builtin
from finis._base.objects import Object
from finis._diagnosis.result import Blocker
from finis._diagnosis.rules import admission, contents, owner, ownership, remedies, volumes, waits
from finis._diagnosis.rules.step import Step, combine
from finis._graph.fields import condition, dig, is_a
from finis._graph.inquiry import Get, Inquiry, Scan, each

_SHOWN = 3
_STATES = {"alive": "is running", "gone": "appears to be gone", "unknown": "may not be running"}


def forecast(inquiry: Inquiry, obj: Object) -> Step:
    texts = each(lambda finalizer: _finalizer(inquiry, obj, finalizer), obj.finalizers)
    awaited = [text for some in (*texts, _by_kind(inquiry, obj)) for text in some]
    notes = [f"A delete would wait for {text}." for text in awaited]
    if not notes and not inquiry.unseen:
        notes = ["A delete would wait for nothing."]
    if ignored := ownership.unfollowed(inquiry, obj):
        notes.append(f"It will not go with an owner, since {ignored.why}.")
    if obj.namespace:
        namespace = inquiry.peek(Get(kinds.Namespace, None, obj.namespace)).one
        if namespace and namespace.deleting:
            notes.append(
                f"It will go with its namespace: see `finis why namespace/{obj.namespace}`."
            )
    if (refused := admission.refusals(inquiry, obj, "delete")).waits:
        return refused._replace(notes=tuple(notes))
    blocker = Blocker(
        obj.ref,
        "not-deleting",
        detail="; ".join(
            ["nobody has deleted it", *(f"a delete would wait for {t}" for t in awaited)]
        ),
        remedies=(remedies.delete_and_wait(inquiry.evidence, obj.ref),),
    )
    return combine(Step((blocker,), notes=tuple(notes)), volumes.at_stake(inquiry, obj))


def _finalizer(inquiry: Inquiry, obj: Object, finalizer: str) -> list[str]:
    refusals = admission.refusals(inquiry, obj, "release", finalizer).refusals
    texts = [f"{r.blocker.object}, whose webhook is down" for r in refusals if r.dead]
    if not waits.applies(finalizer, obj):
        found = owner.verdict(inquiry, obj, finalizer).owner
        whose = (
            f"owner, {found.manager}, {_STATES[found.state]}"
            if found.manager
            else "owner is unknown"
        )
        return [f"finalizer {finalizer}, whose {whose}", *texts]
    if finalizer in waits.FOLLOWED and builtin.BUILTIN[finalizer].kind:
        users = waits.FOLLOWED[finalizer](inquiry, obj)
        refs = [
            *(blocker.object for blocker in users.blockers),
            *(link.ref for link in users.links),
        ]
        more = [f"{len(refs) - _SHOWN:,} more that use it"] * (len(refs) > _SHOWN)
        return [*(f"{ref}, which uses it" for ref in refs[:_SHOWN]), *more, *texts]
    return [f"{builtin.BUILTIN[finalizer].waits_for} ({finalizer})", *texts]


def _by_kind(inquiry: Inquiry, obj: Object) -> list[str]:
    if is_a(obj, kinds.Namespace):
        objects = inquiry.ask(Scan(obj.name)).objects
        down = inquiry.once(contents.unavailable_apis).blockers
        spec = [f for f in dig(obj, "spec", "finalizers") or () if f != builtin.NAMESPACE]
        return [
            *(f"finalizer {finalizer} in its spec" for finalizer in spec),
            *contents.finalizer_texts(objects),
            *(f"{blocker.object}, which is unavailable" for blocker in down),
            *["its Pods to shut down"] * any(is_a(other, kinds.Pod) for other in objects),
        ]
    if is_a(obj, kinds.CustomResourceDefinition):
        objects, unread = contents.instances(inquiry, obj)
        return [*contents.finalizer_texts(objects), *["its conversion webhook"] * unread.waits]
    if is_a(obj, kinds.Pod) and (name := dig(obj, "spec", "nodeName")):
        if dig(obj, "status", "phase") in ("Succeeded", "Failed"):
            return []
        node = inquiry.ask(Get(kinds.Node, None, name)).one
        down_ = node and condition(node, "Ready").get("status") != "True"
        return [f"the kubelet of Node {name}{', which is not ready' if down_ else ' to stop it'}"]
    return []
