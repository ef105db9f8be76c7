"""The programs that a cluster runs and the Leases that they hold, indexed once."""

from __future__ import annotations

import re
from collections.abc import Iterable
from datetime import datetime, timedelta
from typing import Any, NamedTuple

import msgspec

from finis import kinds, names
from finis._base.objects import Object
from finis._graph import managers
from finis._graph.fields import dig, entries, moment
from finis._graph.inquiry import Inquiry, visible
from finis._graph.rbac import Account

WORKLOAD_KINDS = (kinds.Deployment, kinds.StatefulSet, kinds.DaemonSet)
_NAME_LABELS = ("app", "app.kubernetes.io/name", "k8s-app", "name")
# Kubernetes generates names without vowels, so no word is taken for a suffix.
_RANDOM = "[bcdfghjklmnpqrstvwxz2456789]"
_POD_SUFFIX = {
    "Deployment": re.compile(rf"-({_RANDOM}{{4,10}}|(?=[a-z]*\d)\w{{4,10}})-[a-z0-9]{{5}}(\W|$)"),
    "StatefulSet": re.compile(r"-[0-9]+(\W|$)"),
    "DaemonSet": re.compile(rf"-{_RANDOM}{{5}}(\W|$)"),
}
# A generated name keeps this much of its base.
_LONGEST_BASE = 58


class Lease(NamedTuple):
    """`writers` are its field managers, and the controllers that a finis process says it runs."""

    obj: Object
    holder: str
    expires: datetime
    # The same by the server's clock, which stamps managedFields; the holder's may be off.
    expires_there: datetime
    writers: frozenset[str]

    @property
    def pod(self) -> str:
        """client-go's holder is the host name, which in a cluster is the Pod's, and a suffix."""
        return self.holder.partition("_")[0]

    @property
    def program(self) -> str:
        """The name of the workload that its holder would belong to."""
        return re.sub(r"(-[a-z0-9]{6,10})?-[a-z0-9]{5}$|-[0-9]+$", "", self.pod)

    def is_held(self, now: datetime) -> bool:
        return bool(self.holder) and self.expires > now


def read_lease(obj: Object) -> Lease:
    spec = dig(obj, "spec") or {}
    renewed = moment(spec.get("renewTime") or spec.get("acquireTime")) or obj.created
    assert renewed, "the server stamps every object"
    lasts = timedelta(seconds=spec.get("leaseDurationSeconds") or 0)
    written = entries(obj, "metadata", "managedFields")
    stamped = max(filter(None, (moment(entry.get("time")) for entry in written)), default=renewed)
    writers = {entry.get("manager") or "" for entry in written}
    writers.update(re.findall(r'"([^"]+)"', obj.annotations.get(names.RUNS_ANNOTATION, "")))
    holder = spec.get("holderIdentity") or ""
    return Lease(obj, holder, renewed + lasts, stamped + lasts, frozenset(writers))


class Workload(msgspec.Struct, eq=False):
    """`commands` are its executables, and `aliases` add its images, containers and labels."""

    obj: Object
    account: Account
    commands: frozenset[str]
    aliases: frozenset[str]
    images: tuple[str, ...]
    ready: int
    leases: list[Lease] = []


def pod_spec(workload: Object) -> dict[str, Any]:
    path = ("spec",) if workload.kind.kind == "Pod" else ("spec", "template", "spec")
    return dig(workload, *path) or {}


def account_of(workload: Object) -> Account:
    name = pod_spec(workload).get("serviceAccountName") or "default"
    return Account(workload.namespace or "", name)


def ready_pods(workload: Object) -> int:
    body = workload.to_dict()
    if workload.kind.kind == "Pod":
        conditions = entries(body, "status", "conditions")
        return sum((c.get("type"), c.get("status")) == ("Ready", "True") for c in conditions)
    if dig(body, "spec", "replicas") == 0:
        return 0
    return dig(body, "status", "readyReplicas") or dig(body, "status", "numberReady") or 0


def read_workload(obj: Object) -> Workload:
    containers = entries(pod_spec(obj), "containers")
    images = tuple(re.sub(r"(:[^/]*)?(@.*)?$", "", c.get("image", ""), count=1) for c in containers)
    commands: set[str] = set()
    for container in containers:
        # An image's entry point is often an init program, and the first argument the real one.
        paths = [first for first in (container.get("args") or [])[:1] if first.startswith("/")]
        commands.update(p.rpartition("/")[2] for p in (container.get("command") or paths)[:1])
    aliases = {
        *commands,
        *(image.rpartition("/")[2] for image in images),
        *(container.get("name", "") for container in containers),
        *(obj.labels.get(label, "") for label in _NAME_LABELS),
    }
    return Workload(
        obj,
        account_of(obj),
        frozenset(commands),
        frozenset(aliases) - {""},
        images,
        ready_pods(obj),
    )


class Workloads:
    """`whole` and `whole_leases` are false where some could not be read."""

    def __init__(
        self, workloads: Iterable[Object], whole: bool, leases: Iterable[Object], whole_leases: bool
    ) -> None:
        self.whole, self.whole_leases = whole, whole_leases
        self.all = [read_workload(obj) for obj in workloads]
        self.leases = [read_lease(obj) for obj in leases if obj.namespace != "kube-node-lease"]
        self.by_account: dict[Account, list[Workload]] = {}
        self._by_name: dict[tuple[str | None, str], list[Workload]] = {}
        self._by_stem: dict[str, list[Workload]] = {}
        self._leases: dict[str, list[Lease]] = {}
        self._holders: dict[str, Workload] = {}
        for workload in self.all:
            self.by_account.setdefault(workload.account, []).append(workload)
            for place in (None, workload.obj.namespace):
                name = workload.obj.name[:_LONGEST_BASE]
                self._by_name.setdefault((place, name), []).append(workload)
            for key in _keys(workload.obj.name, *workload.aliases):
                self._by_stem.setdefault(key, []).append(workload)
        for lease in self.leases:
            suffix = lease.obj.name.partition(".")[2]
            for key in {*lease.writers, suffix, *_keys(lease.obj.name, lease.program)}:
                self._leases.setdefault(key, []).append(lease)
            if holder := self._find_holder(lease):
                self._holders[lease.obj.uid] = holder
                holder.leases.append(lease)

    def holder(self, lease: Lease) -> Workload | None:
        return self._holders.get(lease.obj.uid)

    def called(self, manager: str) -> list[Workload]:
        """Those that may bear this name, or run a program of it. The caller looks closer."""
        return self._by_stem.get(managers.stem(manager), [])

    def leases_of(self, manager: str | None, domain: str) -> list[Lease]:
        """The Leases that a controller of this name holds or held, the latest first."""
        if manager and not managers.is_generic(manager):
            near = (*self._leases.get(manager, ()), *self._leases.get(managers.stem(manager), ()))
            found = [
                lease
                for lease in near
                if manager in lease.writers
                or any(managers.is_named_for(n, manager) for n in (lease.obj.name, lease.program))
            ]
        else:
            # Scaffolding names a Lease `HASH.DOMAIN`, and the kind's group is DOMAIN or below it.
            labels = domain.split(".")
            found = [
                lease
                for suffix in (".".join(labels[n:]) for n in range(len(labels) - 1))
                for lease in self.leases_in(suffix)
                if suffix == domain or manager in lease.writers
            ]
        distinct = {lease.obj.uid: lease for lease in found}
        return sorted(distinct.values(), key=lambda lease: lease.expires, reverse=True)

    def signed_by(self, manager: str) -> list[Lease]:
        return [lease for lease in self._leases.get(manager, ()) if manager in lease.writers]

    def leases_in(self, domain: str) -> list[Lease]:
        found = self._leases.get(domain, ())
        return [lease for lease in found if lease.obj.name.partition(".")[2] == domain]

    def _find_holder(self, lease: Lease) -> Workload | None:
        pod, namespace = lease.pod, lease.obj.namespace
        cuts = [match.start() for match in re.finditer("-", pod)]
        if len(pod) == _LONGEST_BASE + 5:
            cuts.append(_LONGEST_BASE)
        for place in (namespace, None):
            for cut in reversed(cuts):
                found = self._by_name.get((place, pod[:cut]), ())
                # Elsewhere, a namesake of the holder counts only if it is the only one.
                for workload in found if place or len(found) == 1 else ():
                    cut_short = len(pod) == _LONGEST_BASE + 5 and _is_cut_suffix(pod[cut:])
                    if cut_short or _POD_SUFFIX[workload.obj.kind.kind].match(pod, cut):
                        return workload
        if _POD_SUFFIX["Deployment"].search(pod):
            return None
        # It was given up, or is held under the name of a Node or a UUID.
        parts = lease.obj.name.split("-")
        for name in ("-".join(parts[:n]) for n in range(len(parts), 0, -1)):
            for workload in self._by_name.get((namespace, name), ()):
                if managers.is_named_for(lease.obj.name, name):
                    return workload
        return None


def workloads(inquiry: Inquiry, namespace: str | None) -> Workloads:
    """For `Inquiry.once`. `namespace` is where to look if the cluster cannot be read whole."""
    return Workloads(
        *visible(inquiry, WORKLOAD_KINDS, namespace), *visible(inquiry, (kinds.Lease,), namespace)
    )


def _is_cut_suffix(text: str) -> bool:
    return bool(re.fullmatch(f"-?{_RANDOM}{{5,15}}", text))


def _keys(*called: str) -> set[str]:
    """Every ending of each name's stem, since a release puts its own name in front."""
    stems = [managers.stem(name).split("-") for name in called]
    return {"-".join(parts[n:]) for parts in stems for n in range(len(parts))}
