"""What one object waits for, finalizer by finalizer."""

from __future__ import annotations

from collections.abc import Callable

from finis import kinds
from finis._base import builtin
from finis._base.objects import Object, Ref
from finis._base.text import duration
from finis._diagnosis.result import Blocker, FinalizerOwner
from finis._diagnosis.rules import (
    admission,
    contents,
    foreign,
    owner,
    pods,
    remedies,
    users,
    volumes,
)
from finis._diagnosis.rules.reports import said
from finis._diagnosis.rules.step import Step, combine
from finis._graph.fields import dig, is_a
from finis._graph.inquiry import Get, Inquiry, each
from finis._graph.workloads import read_lease

# The finalizers of Kubernetes whose wait can be followed to other objects.
FOLLOWED: dict[str, Callable[[Inquiry, Object], Step]] = {
    builtin.FOREGROUND: contents.dependents,
    builtin.ORPHAN: contents.orphans,
    builtin.CRD_CLEANUP: contents.definition_instances,
    builtin.CLAIM_PROTECTION: pods.claim_users,
    builtin.VOLUME_PROTECTION: pods.volume_users,
    builtin.CLASS_PROTECTION: pods.class_users,
    builtin.DEVICE_PROTECTION: pods.device_users,
    builtin.SERVICE_CIDR: users.addresses,
    pods.POD_GROUP: pods.group_members,
}
# Storage drivers keep these on a volume for as long as it has a claim.
_AFTER_CLAIM = (builtin.VOLUME_RECLAIM, builtin.CSI_RECLAIM, "external-attacher/")


def step(inquiry: Inquiry, obj: Object) -> Step:
    return combine(*each(lambda rule: rule(inquiry, obj), (_awaited, volumes.at_stake)))


def _awaited(inquiry: Inquiry, obj: Object) -> Step:
    if not obj.deleting:
        return contents.not_reached(inquiry, obj)
    if (stranded := _stranded(inquiry, obj)).waits:
        return stranded
    parts: list[Callable[[], Step]] = []
    if is_a(obj, kinds.Pod):
        parts.append(lambda: pods.shutdown(inquiry, obj))
    if is_a(obj, kinds.Namespace):
        parts.append(lambda: _namespace(inquiry, obj))
    parts.append(
        lambda: combine(*each(lambda f: _held(inquiry, obj, f), dict.fromkeys(obj.finalizers)))
    )
    return combine(*each(lambda part: part(), parts))


def applies(finalizer: str, obj: Object) -> bool:
    """Whether Kubernetes releases this finalizer from the metadata of an object of this kind."""
    known = builtin.BUILTIN.get(finalizer)
    return bool(known and known.kind in (None, obj.kind.kind) and finalizer != builtin.NAMESPACE)


def _stranded(inquiry: Inquiry, obj: Object) -> Step:
    """The server refuses every update in a namespace that is gone, so no finalizer can come off."""
    if not (obj.namespace and obj.finalizers and inquiry.evidence.versions(kinds.Namespace)):
        return Step()
    answer = inquiry.peek(Get(kinds.Namespace, None, obj.namespace))
    if answer.one or answer.unseen:
        return Step()
    namespace = Ref("v1", "Namespace", None, obj.namespace)
    detail = "it was removed before its contents, and until it is back they cannot be changed"
    remedy = remedies.create_namespace(inquiry.evidence, obj.namespace)
    return Step((Blocker(namespace, "namespace-gone", detail=detail, remedies=(remedy,)),))


def _held(inquiry: Inquiry, obj: Object, finalizer: str) -> Step:
    after_claim = is_a(obj, kinds.PersistentVolume) and finalizer.startswith(_AFTER_CLAIM)
    if after_claim and (claim := pods.volume_users(inquiry, obj)).waits:
        return claim
    # A load balancer's controller is the cloud's, unless a workload in the cluster does the job.
    if not applies(finalizer, obj) or (
        finalizer == builtin.LOAD_BALANCER and owner.verdict(inquiry, obj, finalizer).workload
    ):
        return foreign.step(inquiry, obj, finalizer)
    if finalizer in FOLLOWED:
        waiting = FOLLOWED[finalizer](inquiry, obj)
    else:
        waiting = pods.shutdown(inquiry, obj) if finalizer == builtin.JOB_TRACKING else Step()
    preferred = inquiry.evidence.versions(obj.kind)[0].kind.api_version
    refused = foreign.release(inquiry, obj, finalizer, preferred)
    if waiting.waits:
        # A webhook that denies the release now may just be agreeing that it is too early.
        dead = tuple(refusal for refusal in refused.refusals if refusal.binds_all)
        return combine(waiting, refused._replace(refusals=dead))
    return refused if refused.waits else combine(waiting, _unexplained(inquiry, obj, finalizer))


def _unexplained(inquiry: Inquiry, obj: Object, finalizer: str) -> Step:
    """What holds one of Kubernetes' finalizers, other objects aside: its controller, or time."""
    controller, waits_for = builtin.BUILTIN[finalizer][1:]
    evidence: tuple[str, ...] = (f"added by: Kubernetes' {controller}",)
    verdict = FinalizerOwner(controller, "unknown", evidence)
    lease = inquiry.peek(Get(kinds.Lease, "kube-system", controller)).one
    if lease:
        lapse = inquiry.now - read_lease(lease).expires
        if lapse > contents.PATIENCE:
            evidence += (f"lease: kube-system/{controller}, expired {duration(lapse)} ago",)
            detail = f"{controller}, which releases {finalizer}, is not running"
            advice = f"Bring {controller} back."
            down = verdict._replace(evidence=evidence)
            return Step(
                (Blocker(obj.ref, "finalizer", finalizer, (), detail, down, advice=advice),)
            )
        if lapse.total_seconds() < 0:
            held = (*evidence, f"lease: kube-system/{controller}, held")
            verdict = FinalizerOwner(controller, "alive", held)
    young = contents.age(inquiry, obj) < contents.PATIENCE
    if finalizer in (*FOLLOWED, builtin.NAMESPACE) or (finalizer == builtin.JOB_TRACKING and young):
        return Step()
    blocker = Blocker(
        obj.ref,
        "finalizer",
        finalizer,
        detail=f"{finalizer} waits for {waits_for}",
        owner=verdict,
        said=said(inquiry, obj),
        remedies=()
        if verdict.state == "alive"
        else (remedies.sweep(inquiry.evidence, obj, finalizer, orphaned=False),),
        advice=f"Look at the log of {controller}.",
    )
    return Step((blocker,))


def _namespace(inquiry: Inquiry, obj: Object) -> Step:
    """A namespace has a second list of finalizers, in its spec."""
    answer = inquiry.ask(Get(kinds.Namespace, None, obj.name))
    whole = answer.one
    if whole is None:
        return contents.namespace_contents(inquiry, obj.name, None) if answer.unseen else Step()
    finalizers = dig(whole, "spec", "finalizers") or ()
    steps = []
    if builtin.NAMESPACE in finalizers:
        steps.append(contents.namespace_contents(inquiry, obj.name, whole))
        steps.append(_unexplained(inquiry, obj, builtin.NAMESPACE))
    if finalizers:
        refused = admission.refusals(inquiry, whole, "finalize", finalizers[0])
        early = any(step.waits for step in steps)
        steps.append(
            refused._replace(
                refusals=tuple(r for r in refused.refusals if r.binds_all or not early)
            )
        )
    for finalizer in finalizers:
        if finalizer != builtin.NAMESPACE:
            verdict = owner.verdict(inquiry, whole, finalizer)
            abandon = remedies.finalize_namespace(inquiry.evidence, whole, finalizer)
            blocker = Blocker(
                obj.ref,
                "finalizer",
                finalizer,
                detail="it waits for its controller to release this entry of spec.finalizers",
                owner=verdict.owner,
                remedies=() if verdict.owner.state == "alive" else (abandon,),
                advice=foreign.advice(inquiry, whole, verdict),
            )
            steps.append(Step((blocker,)))
    return combine(*steps)
