"""Which workload releases a finalizer, by evidence: RBAC, field managers and Leases.

Every workload whose account may update the kind is a suspect, and so is every such account that
no workload uses: that is what a deleted controller leaves behind. If such an account fits best,
the webhooks and sibling controllers that still run beside it are not the controller.
"""

from __future__ import annotations

from typing import NamedTuple

from finis import kinds
from finis._base.kind import Kind
from finis._base.objects import Object
from finis._graph import managers
from finis._graph.fields import dig
from finis._graph.inquiry import Inquiry, Listing
from finis._graph.rbac import RBAC_KINDS, Account, Grant, Rbac, Reach, rbac
from finis._graph.suspects import Suspect, Wanted, weigh
from finis._graph.workloads import (
    WORKLOAD_KINDS,
    Lease,
    Workload,
    Workloads,
    read_workload,
    workloads,
)

_SOURCES = (kinds.Lease, *WORKLOAD_KINDS, *RBAC_KINDS)
_SHOWN = 3


class Releaser(NamedTuple):
    """Who releases a finalizer.

    `workload` is the one that the evidence names, and `candidates` are all that may be it.
    `nobody` means that every place was read and no workload may do the job; a controller can
    still run outside the cluster. `denied` is the workload's account, if RBAC does not let it
    update the object. `leases` are the controller's, the latest first.
    """

    manager: str | None
    workload: Object | None = None
    candidates: tuple[Object, ...] = ()
    nobody: bool = False
    evidence: tuple[str, ...] = ()
    denied: Account | None = None
    leases: tuple[Lease, ...] = ()


def releaser(inquiry: Inquiry, obj: Object, finalizer: str) -> Releaser:
    """The object's metadata is enough, with its managedFields."""
    author = managers.author(obj, finalizer)
    versions = inquiry.evidence.versions(obj.kind)
    wanted = Wanted(
        Kind(obj.kind.api_version, obj.kind.kind),
        versions[0].plural if versions else f"{obj.kind.kind.lower()}s",
        finalizer,
        author.manager,
        author.keeps_status,
        any("status" in version.subresources for version in versions),
    )
    place = vantage(inquiry, obj.namespace)
    # Most namespaces have no grant and no controller of their own, and so share one answer.
    special = obj.namespace in inquiry.once(_namesakes, wanted, place) or (
        obj.namespace in inquiry.once(rbac, place).grants(obj.kind.group, wanted.plural)
    )
    return inquiry.once(_find, wanted, obj.namespace if special else None, place)


def vantage(inquiry: Inquiry, namespace: str | None) -> str | None:
    """None where the cluster can be read whole, and otherwise the namespace to fall back to."""
    return namespace if inquiry.once(_is_blind) else None


def _is_blind(inquiry: Inquiry) -> bool:
    inquiry.need(*map(Listing, _SOURCES))
    return any(inquiry.peek(Listing(kind)).unseen for kind in _SOURCES)


def _leases(inquiry: Inquiry, wanted: Wanted, place: str | None) -> dict[str | None, list[Lease]]:
    """The Leases of a controller of this name by namespace, and under None all of them."""
    found = inquiry.once(workloads, place).leases_of(wanted.manager, wanted.domain)
    found = [lease for lease in found if not wanted.is_another_instance(lease)]
    places: dict[str | None, list[Lease]] = {None: found}
    for lease in found:
        places.setdefault(lease.obj.namespace, []).append(lease)
    return places


def _left_behind(inquiry: Inquiry, wanted: Wanted, place: str | None) -> set[str | None]:
    """The namespaces with a lapsed Lease of this controller, whose holder no longer exists."""
    running, about = inquiry.once(workloads, place), managers.words(wanted.kind.kind)
    leases = inquiry.once(_leases, wanted, place)[None] + [
        lease
        for lease in running.signed_by(wanted.manager or "")
        if about and about <= managers.words(lease.obj.name)
    ]
    return {
        lease.obj.namespace
        for lease in leases
        if not (running.holder(lease) or lease.is_held(inquiry.now))
    }


def _namesakes(
    inquiry: Inquiry, wanted: Wanted, place: str | None
) -> dict[str | None, list[Workload]]:
    """The workloads that bear the manager's name or hold its Lease, whatever their rights.

    By namespace. Under None are those that may serve another namespace than their own.
    """
    running = inquiry.once(workloads, place)
    grants = inquiry.once(rbac, place).grants(wanted.kind.group, wanted.plural)
    holders = map(running.holder, inquiry.once(_leases, wanted, place)[None])
    called = running.called(wanted.name) if wanted.name else []
    found = list(dict.fromkeys((*called, *filter(None, holders))))
    abroad = {a for namespace, held in grants.items() for a in held if a.namespace != namespace}
    places: dict[str | None, list[Workload]] = {None: []}
    for workload in found:
        account = workload.account
        places.setdefault(account.namespace, []).append(workload)
        if account in abroad or account not in grants.get(account.namespace, ()):
            places[None].append(workload)
    return places


def _suspects(
    inquiry: Inquiry, wanted: Wanted, namespace: str | None, place: str | None
) -> list[Suspect]:
    running, roles = inquiry.once(workloads, place), inquiry.once(rbac, place)
    grants = roles.grants(wanted.kind.group, wanted.plural)
    left = inquiry.once(_left_behind, wanted, place)
    namesakes = inquiry.once(_namesakes, wanted, place)
    accounts = {**grants.get(None, {}), **grants.get(namespace, {})}
    near = namesakes.get(namespace) or namesakes[None]
    seen = [*near, *(w for account in accounts for w in running.by_account.get(account, ()))]
    unused = [a for a in accounts if a.name and a not in running.by_account]

    def suspect(account: Account, workload: Workload | None) -> Suspect:
        grant = roles.grant(account, wanted.kind.group, wanted.plural, namespace)
        if len(running.by_account.get(account, ())) > 1:
            grant = grant._replace(shared=True)
        groups = inquiry.once(_groups, account, place)
        return weigh(
            wanted, account, workload, grant, groups, account in accounts, account.namespace in left
        )

    found = [suspect(workload.account, workload) for workload in dict.fromkeys(seen)]
    # Where workloads are hidden, an account that seems unused proves nothing.
    return found + [suspect(account, None) for account in unused if running.whole]


def _groups(inquiry: Inquiry, account: Account, place: str | None) -> set[str]:
    return inquiry.once(rbac, place).groups(account)


def _find(inquiry: Inquiry, wanted: Wanted, namespace: str | None, place: str | None) -> Releaser:
    running, roles = inquiry.once(workloads, place), inquiry.once(rbac, place)
    everyone = _suspects(inquiry, wanted, namespace, place)
    best, proven = _best([suspect for suspect in everyone if suspect.possible], namespace)
    evidence = []
    whole = running.whole and running.whole_leases and roles.whole
    if best and not best[0].workload:
        # A bare Pod, a Job or a workload of a custom kind may use the account.
        users = [pod for suspect in best[:_SHOWN] for pod in _users(inquiry, suspect)]
        whole &= not any(
            inquiry.peek(Listing(kinds.Pod, s.account.namespace)).unseen for s in best[:_SHOWN]
        )
        if not users:
            evidence += [f"rbac: {_rights(wanted, s)}, and nothing uses it" for s in best[:_SHOWN]]
        best, proven = users[:1], proven and len(best) == 1
    chosen = best[0] if proven and len(best) == 1 else None
    found = [suspect.workload for suspect in best if suspect.workload]
    leases = _own_leases(inquiry, wanted, namespace, place, found, bool(chosen))
    denied = chosen.account if chosen and roles.whole and not chosen.grant.update else None
    if chosen and chosen.grant.update:
        evidence += [f"rbac: {_rights(wanted, chosen)}"]
    elif not chosen:
        evidence += [f"candidate: {w.obj} may be its controller" for w in found[:_SHOWN]]
    nobody = whole and not found and not any(lease.is_held(inquiry.now) for lease in leases)
    if not found:
        evidence += [_none_text(wanted, everyone, running, roles)]
    return Releaser(
        wanted.manager,
        found[0].obj if chosen else None,
        tuple(workload.obj for workload in found),
        nobody,
        tuple(evidence),
        denied,
        leases,
    )


def _best(suspects: list[Suspect], namespace: str | None) -> tuple[list[Suspect], bool]:
    """Those that fit best, and whether that is enough to call one of them the controller."""
    allowed = [s for s in suspects if s.grant.update]
    live = _top([s for s in allowed if s.workload and s.proven], namespace)
    unused = _top([s for s in allowed if not s.workload], namespace)
    if live and unused and unused[0].rank[:3] > live[0].rank[:3] and not live[0].is_certain:
        live = []
    if live:
        # An unused account that fits as well may be the controller's, or an old installation's.
        rival = unused and not live[0].identified and unused[0].rank[:4] >= live[0].rank[:4]
        if rival and unused[0].rank[:4] > live[0].rank[:4]:
            return unused, True
        return live, not rival
    if unused and unused[0].identified:
        return unused, True
    # One that has lost its rights is known by its name alone.
    specific = any(s.grant.update > Reach.BLANKET and not s.secondary for s in allowed)
    denied = [s for s in suspects if not s.grant.update and (s.named or not specific)]
    if denied:
        return _top(denied, namespace), True
    maybe = [s for s in allowed if s.workload]
    if unused and all(unused[0].rank[:4] > s.rank[:4] for s in maybe):
        return unused, unused[0].proven
    return sorted(maybe, key=lambda s: s.rank, reverse=True), False


def _top(suspects: list[Suspect], namespace: str | None) -> list[Suspect]:
    def rank(suspect: Suspect) -> tuple[object, ...]:
        # Of two installations of one program, it is the one that is near, or else that runs.
        near = suspect.identified and suspect.account.namespace == namespace
        runs = suspect.named and bool(suspect.workload and suspect.workload.ready)
        return (*suspect.rank, near, runs)

    highest = max(map(rank, suspects), default=None)
    return [suspect for suspect in suspects if rank(suspect) == highest]


def _users(inquiry: Inquiry, unused: Suspect) -> list[Suspect]:
    pods = inquiry.once(_pods_by_account, unused.account.namespace).get(unused.account, ())
    return [unused._replace(workload=pod) for pod in pods]


def _pods_by_account(inquiry: Inquiry, namespace: str) -> dict[Account, list[Workload]]:
    found: dict[Account, list[Workload]] = {}
    for pod in inquiry.ask(Listing(kinds.Pod, namespace)).objects:
        if not pod.deleting and dig(pod, "status", "phase") not in ("Succeeded", "Failed"):
            workload = read_workload(pod)
            found.setdefault(workload.account, []).append(workload)
    return found


def _own_leases(
    inquiry: Inquiry,
    wanted: Wanted,
    namespace: str | None,
    place: str | None,
    found: list[Workload],
    chosen: bool,
) -> tuple[Lease, ...]:
    """A Lease that another workload holds is not this controller's, whatever program wrote it."""
    running = inquiry.once(workloads, place)
    named = inquiry.once(_leases, wanted, place)
    leases = list(found[0].leases) if chosen else []
    # A default name and a domain are shared by the other controllers of a project.
    if wanted.name or not chosen:
        homes = [lease for w in found for lease in named.get(w.obj.namespace, ())]
        near = homes if leases or homes else named.get(namespace) or named[None]
        leases += [lease for lease in near if running.holder(lease) in (None, *found)]
    distinct = {lease.obj.uid: lease for lease in leases}.values()
    return tuple(sorted(distinct, key=lambda lease: lease.expires, reverse=True))


def _rights(wanted: Wanted, suspect: Suspect) -> str:
    grant: Grant = suspect.grant
    if grant.update == Reach.BLANKET:
        return f"{suspect.account} may update {wanted.resource}, through a blanket grant"
    status = " and their status" if grant.status else ""
    return f"{suspect.account} may update {wanted.resource}{status}"


def _none_text(wanted: Wanted, everyone: list[Suspect], running: Workloads, roles: Rbac) -> str:
    if not (running.whole and roles.whole):
        return "workload: none found among the workloads and roles that you may read"
    others = [s.workload.obj for s in everyone if s.workload and s.grant.update]
    if not others:
        return f"workload: none in any namespace may update {wanted.resource}"
    which = f"{others[0]} and {len(others) - 1} more" if others[1:] else str(others[0])
    return f"workload: none in any namespace; {which} may update it, but as other programs"
