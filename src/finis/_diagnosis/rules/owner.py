"""Whether a finalizer's controller still runs.

A wrong "gone" makes someone abandon a cleanup that would have run, so it takes proof from two
sides: the controller's own Lease has lapsed, and nothing in the whole cluster could start it again.
Finding no trace of a controller proves nothing, since it may run outside the cluster.
"""

from __future__ import annotations

import re
from datetime import datetime, timedelta
from typing import Literal, NamedTuple

from finis import kinds
from finis._base.kind import Kind
from finis._base.objects import Object
from finis._base.selectors import Selector
from finis._base.text import duration
from finis._diagnosis.result import FinalizerOwner
from finis._diagnosis.rules.reports import reports, said
from finis._graph import managers
from finis._graph.fields import deleted_at, dig, entries, moment
from finis._graph.inquiry import Get, Inquiry, Listing, each

_WORKLOADS = (kinds.Deployment, kinds.StatefulSet, kinds.DaemonSet)
_NAME_LABELS = ("app", "app.kubernetes.io/name", "k8s-app", "name")
# How long an Event counts as a sign of life, and how long a restart may take.
_RECENT = timedelta(minutes=2)
_SHOWN = 3


class Verdict(NamedTuple):
    """`stopped` is a workload that is scaled to zero, and `workload` any that is the owner's."""

    owner: FinalizerOwner
    workload: Object | None = None
    stopped: Object | None = None


class _Lease(NamedTuple):
    obj: Object
    holder: str
    expires: datetime
    # The same by the server's clock, which stamps managedFields; the holder's may be off.
    expires_there: datetime

    @property
    def pod(self) -> str:
        """client-go's holder is the host name, which in a cluster is the Pod's, and a suffix."""
        return self.holder.partition("_")[0]


class _Traces(NamedTuple):
    verdict: Verdict
    lapsed: _Lease | None = None


def verdict(inquiry: Inquiry, obj: Object, finalizer: str) -> Verdict:
    manager, added, _, wrote = managers.author(obj, finalizer)
    inquiry.need(Listing(kinds.Lease), *map(Listing, _WORKLOADS))
    # Where the cluster can be seen whole, the answer is the same for every namespace.
    blind = any(inquiry.peek(Listing(kind)).unseen for kind in (kinds.Lease, *_WORKLOADS))
    place = obj.namespace if blind else None
    found, lapsed = inquiry.once(_traces, manager, added, managers.domain(finalizer), place)
    if manager is None or found.owner.state == "alive":
        return found
    evidence = found.owner.evidence
    state: Literal["alive", "unknown"]
    spoke = inquiry.once(_last_event, manager, obj.namespace)
    # What it did before its Lease lapsed, or before this deletion began, says nothing about now.
    deleted = deleted_at(obj)
    since = lapsed.expires if lapsed else deleted
    # A write is stamped by the server. One that follows the delete always counts.
    quiet_from = since
    if lapsed:
        quiet_from = max(lapsed.expires, min(filter(None, (lapsed.expires_there, deleted))))
    if spoke and (since is None or spoke >= since):
        evidence += (f"events: it reported one {duration(inquiry.now - spoke)} ago",)
        recent = inquiry.now - spoke < _RECENT
        state = "alive" if recent and not found.workload else "unknown"
    elif wrote and since and wrote >= since and _gave_reason(inquiry, obj, found, wrote):
        evidence += (f"last write: it gave its reason {duration(inquiry.now - wrote)} ago",)
        state = "alive"
    elif wrote and quiet_from and wrote > quiet_from:
        evidence += (f"last write: {duration(inquiry.now - wrote)} ago",)
        state = "unknown"
    else:
        return found
    return found._replace(owner=FinalizerOwner(manager, state, evidence))


def _gave_reason(inquiry: Inquiry, obj: Object, found: Verdict, wrote: datetime) -> bool:
    """Whether a finis controller has just said why it holds on. That can be its only trace."""
    if found.workload or found.owner.state == "gone" or inquiry.now - wrote >= _RECENT:
        return False
    return any(entry.source == found.owner.manager for entry in said(inquiry, obj))


def _last_event(inquiry: Inquiry, manager: str, namespace: str | None) -> datetime | None:
    if managers.is_generic(manager):
        return None
    latest = inquiry.once(reports, namespace).latest
    return max(
        (t for who, t in latest.items() if managers.is_named_for(who, manager)), default=None
    )


def _traces(
    inquiry: Inquiry, manager: str | None, added: str, domain: str, namespace: str | None
) -> _Traces:
    name = manager if manager and not managers.is_generic(manager) else None
    all_leases, saw_leases = _visible(inquiry, (kinds.Lease,), namespace)
    all_workloads, saw_workloads = _visible(inquiry, _WORKLOADS, namespace)
    leases = [lease for obj in all_leases if (lease := _lease(obj, manager, name, domain))]
    leases.sort(key=lambda lease: lease.expires, reverse=True)
    held = [lease for lease in leases if lease.holder and lease.expires > inquiry.now]
    workloads = [w for w in all_workloads if _runs(w, name, leases)]
    ready = [w for w in workloads if _ready(w)]
    lapsed = leases[0] if leases and not held else None

    evidence = [added]
    evidence += [f"lease: {_lease_text(lease, inquiry.now)}" for lease in leases[:_SHOWN]]
    if not leases:
        evidence += [f"lease: none found{'' if saw_leases else ' among those that you may read'}"]
    shown = (ready or workloads)[:_SHOWN]
    evidence += each(lambda w: f"workload: {w}, {_workload_text(inquiry, w)}", shown)
    if name and not workloads:
        where = "in any namespace" if saw_workloads else "among those that you may read"
        evidence += [f"workload: none named {name} {where}"]
    if manager and not name:
        evidence += [f'name: "{manager}" is a default that many controllers share']

    state: Literal["alive", "gone", "unknown"] = "unknown"
    if manager is None:
        return _Traces(Verdict(FinalizerOwner(None, state, tuple(evidence))))
    # Leases found by domain alone may be several controllers': one that lapsed may be the one.
    if (held or ready) if name else (held and len(held) == len(leases)):
        state = "alive"
    elif name and lapsed and saw_leases and saw_workloads:
        signs_of_life = _successors(inquiry, all_leases, domain)
        signs_of_life += _signs_of_life(
            inquiry, name, leases, [w for w in all_workloads if w not in workloads]
        )
        evidence += signs_of_life
        if not signs_of_life and all(_is_doomed(inquiry, workload) for workload in workloads):
            state = "gone"
            evidence[1] += "; its holder's Pod does not exist" * _is_pod(leases[0], name)
    usable = [w for w in workloads if not _is_doomed(inquiry, w)]
    stopped = next((w for w in usable if dig(w, "spec", "replicas") == 0), None)
    owner = FinalizerOwner(manager, state, tuple(evidence))
    return _Traces(Verdict(owner, next(iter(ready or usable), None), stopped), lapsed)


def _successors(inquiry: Inquiry, leases: list[Object], domain: str) -> list[str]:
    """An upgrade may rename a controller, and keep the finalizer's domain."""
    found = (read_lease(obj) for obj in leases if obj.name.partition(".")[2] == domain)
    held = [lease for lease in found if lease.holder and lease.expires > inquiry.now]
    return [f"similar: Lease {_lease_text(lease, inquiry.now)}" for lease in held[:_SHOWN]]


def _signs_of_life(
    inquiry: Inquiry, name: str, leases: list[_Lease], others: list[Object]
) -> list[str]:
    """Why a controller whose Leases have lapsed may yet come back."""
    if alike := [workload for workload in others if _resembles(workload, name)]:
        return [f"similar: {workload} may be this controller" for workload in alike[:_SHOWN]]
    pods = inquiry.ask(Listing(kinds.Pod, metadata_only=True))
    holders = {lease.pod for lease in leases}
    for pod in pods.objects:
        if not pod.deleting and (pod.name in holders or managers.resembles(pod.name, name)):
            return [f"pod: {pod} may be this controller"]
    if pods.unseen:
        return ["pod: you may not list Pods in every namespace"]
    # No workload stands for a process outside the cluster, so only time tells that it stopped.
    if not _is_pod(leases[0], name) and inquiry.now - leases[0].expires < _RECENT:
        return ["restart: the Lease lapsed so recently that its holder may be restarting"]
    return []


def _is_pod(lease: _Lease, name: str) -> bool:
    """Whether the holder's name is one that Kubernetes generates for a Pod."""
    generated = "[bcdfghjklmnpqrstvwxz2456789]"
    return bool(
        re.fullmatch(rf".+-{generated}{{6,10}}-{generated}{{5}}", lease.pod)
        or (name in lease.pod and re.fullmatch(r".+-([a-z0-9]{5}|[0-9]+)", lease.pod))
    )


def _visible(
    inquiry: Inquiry, wanted: tuple[Kind, ...], namespace: str | None
) -> tuple[list[Object], bool]:
    """Those in every namespace and True, or else what can be read of this one and False."""
    answers = [inquiry.ask(Listing(kind)) for kind in wanted]
    whole = not any(answer.unseen for answer in answers)
    if not whole and namespace:
        local = each(lambda kind: inquiry.peek(Listing(kind, namespace)), wanted)
        answers = [near if far.unseen else far for far, near in zip(answers, local, strict=True)]
    return [obj for answer in answers for obj in answer.objects], whole


def _lease(obj: Object, manager: str | None, name: str | None, domain: str) -> _Lease | None:
    """The Lease, if it is this controller's."""
    if obj.namespace == "kube-node-lease":
        return None
    lease = read_lease(obj)
    writers = {entry.get("manager") for entry in entries(obj, "metadata", "managedFields")}
    if name:
        workload = re.sub(r"(-[a-z0-9]{6,10})?-[a-z0-9]{5}$|-[0-9]+$", "", lease.pod)
        ours = name in writers or any(managers.is_named_for(n, name) for n in (obj.name, workload))
    else:
        # Scaffolding names a Lease `HASH.DOMAIN`, and the kind's group is DOMAIN or lies below it.
        suffix = obj.name.partition(".")[2]
        ours = (manager in writers and managers.same_domain(domain, suffix)) or suffix == domain
    return lease if ours else None


def read_lease(obj: Object) -> _Lease:
    spec = dig(obj, "spec") or {}
    renewed = moment(spec.get("renewTime") or spec.get("acquireTime")) or obj.created
    assert renewed, "the server stamps every object"
    lasts = timedelta(seconds=spec.get("leaseDurationSeconds") or 0)
    stamps = (moment(entry.get("time")) for entry in entries(obj, "metadata", "managedFields"))
    stamped = max(filter(None, stamps), default=renewed)
    return _Lease(obj, spec.get("holderIdentity") or "", renewed + lasts, stamped + lasts)


def _lease_text(lease: _Lease, now: datetime) -> str:
    where = f"{lease.obj.namespace}/{lease.obj.name}"
    if not lease.holder:
        return f"{where}, given up {duration(now - lease.expires)} ago"
    if lease.expires > now:
        return f"{where}, held by {lease.pod}"
    return f"{where}, expired {duration(now - lease.expires)} ago"


def _aliases(workload: Object) -> list[str]:
    """Its name, and the names of the programs that it runs."""
    found = [workload.name, *(workload.labels.get(label, "") for label in _NAME_LABELS)]
    for container in entries(workload, "spec", "template", "spec", "containers"):
        image = re.split("[:@]", container.get("image", "").rpartition("/")[2])[0]
        program = (container.get("command") or [""])[0].rpartition("/")[2]
        found += [container.get("name", ""), image, program]
    return found


def _runs(workload: Object, name: str | None, leases: list[_Lease]) -> bool:
    pod = rf"{re.escape(workload.name)}((-[a-z0-9]{{6,10}})?-[a-z0-9]{{5}}|-[0-9]+)"
    if any(re.fullmatch(pod, lease.pod) for lease in leases):
        return True
    if name is None:
        return False
    # A chart gives its webhook and its UI the operator's labels, and often its image too.
    if name in workload.name:
        return managers.is_named_for(workload.name, name)
    return any(managers.is_named_for(alias, name) for alias in _aliases(workload))


def _resembles(workload: Object, name: str) -> bool:
    return any(managers.resembles(alias, name) for alias in _aliases(workload))


def _ready(workload: Object) -> int:
    status = dig(workload, "status") or {}
    wanted = dig(workload, "spec", "replicas") != 0
    return (status.get("readyReplicas") or status.get("numberReady") or 0) if wanted else 0


def _is_doomed(inquiry: Inquiry, workload: Object) -> bool:
    """Whether it can never start another Pod."""
    namespace = inquiry.peek(Get(kinds.Namespace, None, workload.namespace or "")).one
    return bool(workload.deleting or (namespace and namespace.deleting))


def _workload_text(inquiry: Inquiry, workload: Object) -> str:
    if ready := _ready(workload):
        return f"{ready} ready"
    if _is_doomed(inquiry, workload):
        return "is being deleted and has no ready Pod"
    if dig(workload, "spec", "replicas") == 0:
        return "scaled to zero"
    selector = Selector(dig(workload, "spec", "selector"))
    for pod in inquiry.ask(Listing(kinds.Pod, workload.namespace)).objects:
        if selector.matches(pod.labels):
            for container in entries(pod, "status", "containerStatuses"):
                if reason := dig(container, "state", "waiting", "reason"):
                    restarts = container.get("restartCount", 0)
                    return f"no Pod is ready: {pod.name} is in {reason} after {restarts} restarts"
    return "no Pod is ready"
