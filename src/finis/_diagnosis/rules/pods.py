"""A Pod waits for its kubelet; claims, volumes and classes wait for what uses them."""

from __future__ import annotations

from dataclasses import replace

from finis import kinds
from finis._base import builtin
from finis._base.objects import Object
from finis._base.text import duration
from finis._diagnosis.result import Blocker
from finis._diagnosis.rules import admission, remedies
from finis._diagnosis.rules.reports import said
from finis._diagnosis.rules.step import Step, combine
from finis._diagnosis.rules.users import used_by
from finis._graph.fields import condition, dig, entries, grace_period, moment
from finis._graph.inquiry import Get, Inquiry, Listing, each

POD_GROUP = "scheduling.k8s.io/podgroup-protection"


def shutdown(inquiry: Inquiry, pod: Object) -> Step:
    """What a deleted Pod waits for, finalizers aside."""
    if not pod.deleting or not grace_period(pod):
        return Step()
    whole = inquiry.ask(Get(kinds.Pod, pod.namespace, pod.name))
    if not whole.unseen and not (whole.one and whole.one.uid == pod.uid):
        return Step()
    name = dig(whole.one, "spec", "nodeName")
    node = inquiry.ask(Get(kinds.Node, None, name)) if name else None
    force = remedies.force_delete(inquiry.evidence, pod)
    overdue = inquiry.now > pod.deleting
    # The kubelet's last act is a DELETE, and so is every way around the kubelet.
    refused = admission.refusals(inquiry, pod, "delete") if overdue else Step()

    if node and node.one and (ready := condition(node.one, "Ready")).get("status") != "True":
        since = moment(ready.get("lastTransitionTime"))
        state = (
            "has not been ready for " + duration(inquiry.now - since) if since else "is not ready"
        )
        why = f" ({ready['reason']})" if ready.get("reason") else ""
        blocker = Blocker(
            node.one.ref,
            "node-unreachable",
            detail=f"it {state}{why}, so no kubelet confirms that its Pods have stopped",
            advice="Bring the machine back, or make sure that it is off before you go on.",
            remedies=(force, remedies.out_of_service(inquiry.evidence, node.one)),
        )
        return combine(Step((blocker,)), refused)
    if node and not node.one and not node.unseen:
        blocker = Blocker(
            pod.ref,
            "node-unreachable",
            detail=f"its Node {name} no longer exists",
            advice="Kubernetes removes the Pods of a missing Node within about a minute.",
            remedies=(force,),
            passing=not refused.waits,
        )
        return combine(Step((blocker,)), refused)
    if refused.waits:
        return refused
    if overdue:
        state = "is ready" if node and node.one else "could not be read"
        detail = f"its grace period ended {duration(inquiry.now - pod.deleting)} ago"
        detail += f", and its Node {name} {state}" if name else ""
        advice = "Look at the kubelet's log: a container may not die, or a volume not unmount."
    else:
        detail = f"it has {duration(pod.deleting - inquiry.now)} left to shut down"
        advice = "Wait: the kubelet kills what still runs when the grace period ends."
    heard = said(inquiry, pod)
    blocker = Blocker(
        pod.ref, "grace-period", None, (), detail, None, heard, (force,), advice, not overdue
    )
    return Step((blocker,))


def claim_users(inquiry: Inquiry, claim: Object) -> Step:
    mounts = inquiry.once(_mounts, claim.namespace)

    def user(mount: tuple[Object, bool]) -> Step:
        pod, ephemeral = mount
        if ephemeral and not (claim.controller and claim.controller.uid == pod.uid):
            return Step()
        if ephemeral and pod.deleting:
            # Such a claim is let go once the Pod has shut down, though the Pod still exists.
            return _through(pod, shutdown(inquiry, pod))
        detail = f"it mounts {claim}, and nobody has deleted it"
        if dig(pod, "status", "phase") in ("Succeeded", "Failed"):
            detail = f"it has ended, but holds {claim} until it is deleted"
        risk = "Its containers stop, and the claim then goes, perhaps with its data."
        return used_by(inquiry, pod, builtin.CLAIM_PROTECTION, detail, "Delete the Pod", risk)

    return combine(*each(user, mounts.get(claim.name, ())))


def _mounts(inquiry: Inquiry, namespace: str | None) -> dict[str, list[tuple[Object, bool]]]:
    """For each claim's name, the scheduled Pods that mount it, and whether as an ephemeral one."""
    found: dict[str, list[tuple[Object, bool]]] = {}
    for pod in inquiry.ask(Listing(kinds.Pod, namespace)).objects:
        spec = dig(pod, "spec") or {}
        for volume in entries(spec, "volumes") if spec.get("nodeName") else ():
            if name := dig(volume, "persistentVolumeClaim", "claimName"):
                found.setdefault(name, []).append((pod, False))
            elif "ephemeral" in volume:
                found.setdefault(f"{pod.name}-{volume['name']}", []).append((pod, True))
    return found


def volume_users(inquiry: Inquiry, volume: Object) -> Step:
    whole = inquiry.ask(Get(volume.kind, None, volume.name)).one
    bound = dig(whole, "spec", "claimRef")
    if not bound or dig(whole, "status", "phase") != "Bound":
        return Step()
    claim = inquiry.ask(Get(kinds.PersistentVolumeClaim, bound["namespace"], bound["name"])).one
    if claim is None or claim.uid != bound.get("uid", claim.uid):
        return Step()
    risk = "Pods can no longer mount it. The volume's data is kept, but nothing refers to it."
    if dig(whole, "spec", "persistentVolumeReclaimPolicy") != "Retain":
        risk = "Pods can no longer mount it, and the volume's data is destroyed."
    detail = f"it is bound to {volume}, and nobody has deleted it"
    return used_by(inquiry, claim, builtin.VOLUME_PROTECTION, detail, "Delete the claim", risk)


def class_users(inquiry: Inquiry, attributes: Object) -> Step:
    questions = (Listing(kinds.PersistentVolume), Listing(kinds.PersistentVolumeClaim))
    inquiry.need(*questions)
    paths = (
        ("spec", "volumeAttributesClassName"),
        ("status", "currentVolumeAttributesClassName"),
        ("status", "modifyVolumeStatus", "targetVolumeAttributesClassName"),
    )
    users = [
        obj
        for question in questions
        for obj in inquiry.ask(question).objects
        if any(dig(obj, *path) == attributes.name for path in paths)
    ]
    detail = f"it uses {attributes}; give it another class, or delete it"
    words = (builtin.CLASS_PROTECTION, detail, "Delete it", "Its data may be destroyed.")
    return combine(*each(lambda user: used_by(inquiry, user, *words), users))


def device_users(inquiry: Inquiry, claim: Object) -> Step:
    whole = inquiry.ask(Get(claim.kind, claim.namespace, claim.name)).one

    def user(reserved: dict[str, str]) -> Step:
        pod = inquiry.ask(Get(kinds.Pod, claim.namespace, reserved["name"])).one
        if pod is None or pod.uid != reserved["uid"]:
            return Step()
        if dig(pod, "status", "phase") in ("Succeeded", "Failed"):
            return Step()
        detail = f"it reserves {claim}, and nobody has deleted it"
        words = (detail, "Delete the Pod", "Its containers stop.")
        return used_by(inquiry, pod, builtin.DEVICE_PROTECTION, *words)

    reservations = entries(whole, "status", "reservedFor")
    return combine(*each(user, (r for r in reservations if r.get("resource") == "pods")))


def group_members(inquiry: Inquiry, group: Object) -> Step:
    members = [
        pod
        for pod in inquiry.ask(Listing(kinds.Pod, group.namespace)).objects
        if dig(pod, "spec", "schedulingGroup", "podGroupName") == group.name
        and dig(pod, "status", "phase") not in ("Succeeded", "Failed")
    ]
    words = (f"it is in {group}, and has not ended", "Delete the Pod", "Its containers stop.")
    return combine(*each(lambda pod: used_by(inquiry, pod, POD_GROUP, *words), members))


def _through(link: Object, step: Step) -> Step:
    """Another object's step, as seen from one that waits for it."""

    def longer(blocker: Blocker) -> Blocker:
        return blocker if blocker.object == link.ref else replace(blocker, path=(link.ref,))

    return step._replace(
        blockers=tuple(map(longer, step.blockers)),
        refusals=tuple(r._replace(blocker=longer(r.blocker)) for r in step.refusals),
    )
