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
from finis._graph.fields import deleted_at, dig, entries
from finis._graph.inquiry import Get, Inquiry, Listing
from finis._graph.rbac import Account, rbac
from finis._graph.releasers import Releaser, releaser, vantage
from finis._graph.workloads import Lease, Workloads, account_of, ready_pods, workloads

# How long an Event counts as a sign of life, and how long a restart may take.
_RECENT = timedelta(minutes=2)
_SHOWN = 3
_PODS = Listing(kinds.Pod, metadata_only=True)


class Verdict(NamedTuple):
    """`workload` is the owner's, unless it is being deleted; `stopped` if it is scaled to zero.

    `denied` is its account, if RBAC does not let that update the object.
    """

    owner: FinalizerOwner
    workload: Object | None = None
    stopped: Object | None = None
    denied: Account | None = None


class _Traces(NamedTuple):
    verdict: Verdict
    lapsed: Lease | None = None


def verdict(inquiry: Inquiry, obj: Object, finalizer: str) -> Verdict:
    manager, added, _, wrote, _ = managers.author(obj, finalizer)
    who, place = releaser(inquiry, obj, finalizer), vantage(inquiry, obj.namespace)
    found, lapsed = inquiry.once(_traces, who, added, managers.domain(finalizer), place)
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
    return found._replace(owner=found.owner._replace(state=state, evidence=evidence))


def known_kinds(inquiry: Inquiry, found: Verdict) -> tuple[Kind, ...] | None:
    """The kinds that the controller may see, and so could wait for. None is any."""
    if found.workload is None or found.denied:
        return None
    account = account_of(found.workload)
    return inquiry.once(_known_kinds, account, vantage(inquiry, account.namespace))


def _known_kinds(inquiry: Inquiry, account: Account, place: str | None) -> tuple[Kind, ...] | None:
    roles = inquiry.once(rbac, place)
    allowed = roles.resources(account)
    if not (roles.whole and allowed) or ("*", "*") in allowed:
        return None
    return tuple(
        resource.kind
        for resource, *_ in inquiry.evidence.served.values()
        if resource.plural != "events" and (not resource.verbs or "list" in resource.verbs)
        for group in (resource.kind.group,)
        if allowed & {(group, resource.plural), (group, "*"), ("*", resource.plural)}
    )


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


def _traces(inquiry: Inquiry, who: Releaser, added: str, domain: str, place: str | None) -> _Traces:
    manager, workload, leases = who.manager, who.workload, who.leases
    name = manager if manager and not managers.is_generic(manager) else None
    running = inquiry.once(workloads, place)
    held = [lease for lease in leases if lease.is_held(inquiry.now)]
    lapsed = leases[0] if leases and not held else None

    evidence = [added]
    evidence += [f"lease: {_lease_text(lease, inquiry.now)}" for lease in leases[:_SHOWN]]
    if not leases:
        evidence += [f"lease: none found{'' if running.whole_leases else ' where you may look'}"]
    if workload:
        evidence += [f"workload: {workload}, {_workload_text(inquiry, workload)}"]
    evidence += who.evidence
    if who.denied:
        evidence += [f"rbac: {who.denied} may not update it, so it cannot remove the finalizer"]
    if manager and not name and not workload:
        evidence += [f'name: "{manager}" is a default that many controllers share']

    state: Literal["alive", "gone", "unknown"] = "unknown"
    nobody = who.nobody
    # Leases found by domain alone may be several controllers': one that lapsed may be the one.
    leads = held and (name or workload or (manager and len(held) == len(leases)))
    copies = name and who.candidates and all(_is_copy(w, name) for w in who.candidates)
    if leads or (workload and ready_pods(workload)) or copies:
        state = "alive"
    elif name and lapsed and running.whole and running.whole_leases:
        pods = _holding_pods(inquiry, name, leases, running)
        nobody &= not pods
        signs_of_life = pods or _successors(inquiry, name, domain, who, running)
        evidence += signs_of_life
        if not signs_of_life and all(_is_doomed(inquiry, one) for one in who.candidates):
            state = "gone"
            evidence[1] += "; its holder's Pod does not exist" * _is_pod(leases[0], name)
    usable = workload if workload and not _is_doomed(inquiry, workload) else None
    stopped = usable if usable and dig(usable, "spec", "replicas") == 0 else None
    owner = FinalizerOwner(
        manager, state, tuple(evidence), workload.ref if workload else None, nobody
    )
    return _Traces(Verdict(owner, usable, stopped, who.denied), lapsed)


def _is_copy(workload: Object, name: str) -> bool:
    """Whichever of several installations it is, it runs."""
    return managers.is_named_for(workload.name, name) and ready_pods(workload) > 0


def _holding_pods(
    inquiry: Inquiry, name: str, leases: tuple[Lease, ...], running: Workloads
) -> list[str]:
    """A Pod that held the Lease, or bears the name, and that no known workload runs."""
    pods = inquiry.once(_pods)
    found = [pods.get(lease.pod) for lease in leases if not running.holder(lease)]
    if pod := next(filter(None, found), None) or inquiry.once(_bare_namesake, name):
        return [f"pod: {pod} may be this controller"]
    hidden = inquiry.peek(_PODS).unseen
    return ["pod: you may not list Pods in every namespace"] if hidden else []


def _pods(inquiry: Inquiry) -> dict[str, Object]:
    return {pod.name: pod for pod in inquiry.ask(_PODS).objects if not pod.deleting}


def _bare_namesake(inquiry: Inquiry, name: str) -> Object | None:
    for pod in inquiry.once(_pods).values():
        known = pod.controller and pod.controller.kind in ("ReplicaSet", "StatefulSet", "DaemonSet")
        if not known and managers.resembles(pod.name, name):
            return pod
    return None


def _namesakes(inquiry: Inquiry, name: str, running: Workloads) -> list[Object]:
    return [
        workload.obj
        for workload in running.all
        if any(managers.resembles(alias, name) for alias in (workload.obj.name, *workload.aliases))
    ]


def _successors(
    inquiry: Inquiry, name: str, domain: str, who: Releaser, running: Workloads
) -> list[str]:
    """Why a controller whose Leases have lapsed may yet come back, perhaps under a new name."""
    if held := [lease for lease in running.leases_in(domain) if lease.is_held(inquiry.now)]:
        return [f"similar: Lease {_lease_text(lease, inquiry.now)}" for lease in held[:_SHOWN]]
    alike = inquiry.once(_namesakes, name, running)[: _SHOWN + len(who.candidates)]
    if others := [workload for workload in alike if workload not in who.candidates]:
        return [f"similar: {workload} has a name like its own" for workload in others[:_SHOWN]]
    # No workload stands for a process outside the cluster, so only time tells that it stopped.
    latest = who.leases[0]
    if not _is_pod(latest, name) and inquiry.now - latest.expires < _RECENT:
        return ["restart: the Lease lapsed so recently that its holder may be restarting"]
    return []


def _is_pod(lease: Lease, name: str) -> bool:
    """Whether the holder's name is one that Kubernetes generates for a Pod."""
    generated = "[bcdfghjklmnpqrstvwxz2456789]"
    return bool(
        re.fullmatch(rf".+-{generated}{{6,10}}-{generated}{{5}}", lease.pod)
        or (name in lease.pod and re.fullmatch(r".+-([a-z0-9]{5}|[0-9]+)", lease.pod))
    )


def _lease_text(lease: Lease, now: datetime) -> str:
    where = f"{lease.obj.namespace}/{lease.obj.name}"
    if not lease.holder:
        return f"{where}, given up {duration(now - lease.expires)} ago"
    if lease.expires > now:
        return f"{where}, held by {lease.pod}"
    return f"{where}, expired {duration(now - lease.expires)} ago"


def _is_doomed(inquiry: Inquiry, workload: Object) -> bool:
    """Whether it can never start another Pod."""
    namespace = inquiry.peek(Get(kinds.Namespace, None, workload.namespace or "")).one
    return bool(workload.deleting or (namespace and namespace.deleting))


def _workload_text(inquiry: Inquiry, workload: Object) -> str:
    if ready := ready_pods(workload):
        return f"{ready} ready"
    if _is_doomed(inquiry, workload):
        return "is being deleted and has no ready Pod"
    if dig(workload, "spec", "replicas") == 0:
        return "scaled to zero"
    if dig(workload, "status", "desiredNumberScheduled") == 0:
        return "no Node is meant to run it"
    selector = Selector(dig(workload, "spec", "selector") or dict(workload.labels))
    for pod in inquiry.ask(Listing(kinds.Pod, workload.namespace)).objects:
        if selector.matches(pod.labels):
            for container in entries(pod, "status", "containerStatuses"):
                if reason := dig(container, "state", "waiting", "reason"):
                    restarts = container.get("restartCount", 0)
                    return f"no Pod is ready: {pod.name} is in {reason} after {restarts} restarts"
    return "no Pod is ready"
