"""How well one workload, or one service account that nothing uses, fits a finalizer."""

from __future__ import annotations

from collections.abc import Collection
from typing import NamedTuple

from finis._base.groups import is_custom
from finis._base.kind import Kind
from finis._graph import managers
from finis._graph.rbac import Account, Grant, Reach
from finis._graph.workloads import Lease, Workload


class Wanted(NamedTuple):
    """A finalizer on a kind, and what managedFields say of its controller."""

    kind: Kind
    plural: str
    finalizer: str
    manager: str | None
    keeps_status: bool
    has_status: bool

    @property
    def name(self) -> str | None:
        """The manager, unless it is a default that many programs share."""
        return None if not self.manager or managers.is_generic(self.manager) else self.manager

    @property
    def domain(self) -> str:
        return managers.domain(self.finalizer)

    @property
    def resource(self) -> str:
        return f"{self.plural}.{self.kind.group}".rstrip(".")

    @property
    def is_own(self) -> bool:
        """Whether it is the finalizer of the kind's own controller, which RBAC can single out."""
        own = self.keeps_status or managers.is_kinds_own(self.finalizer, self.kind.group)
        return is_custom(self.kind) and (own or "." not in self.domain)

    def is_another_instance(self, lease: Lease) -> bool:
        """A sidecar that many drivers run names both its finalizer and its Lease after each."""
        program, _, instance = self.finalizer.partition("/")
        name = lease.obj.name
        return "." not in program and name.startswith(f"{program}-") and instance not in name


class Suspect(NamedTuple):
    """`possible` unless something rules it out; `proven` if it needs no more than to rank first.

    `identified` by the manager's own name, which it bears (`named`), runs or signs a Lease with.
    """

    account: Account
    workload: Workload | None
    grant: Grant
    possible: bool
    proven: bool
    identified: bool
    named: bool
    secondary: bool
    is_certain: bool
    rank: tuple[object, ...]


def weigh(
    wanted: Wanted,
    account: Account,
    workload: Workload | None,
    grant: Grant,
    groups: Collection[str],
    mentioned: bool,
    lease_left: bool,
) -> Suspect:
    """`groups` are those in which the account may write, and `mentioned` is whether any of its
    rules names the kind. `lease_left` is a lapsed Lease of this controller beside it, whose holder
    no longer exists.
    """
    title = workload.obj.name if workload else account.name
    leases = workload.leases if workload else []
    commands = workload.commands if workload else frozenset()
    manager, name = wanted.manager or "", wanted.name
    specific = grant.update > Reach.BLANKET

    named = runs = False
    signs = any(manager in lease.writers for lease in leases)
    if name:
        named = managers.is_named_for(title, name) or (
            specific and managers.is_part_of(title, name)
        )
        aliases = workload.aliases if workload else ()
        runs = any(managers.is_named_for(alias, name) for alias in aliases)
        signs |= any(managers.is_named_for(lease.obj.name, name) for lease in leases)
        # A chart gives every part the operator's labels, and often its image too.
        runs &= specific or name in commands or name not in title
    else:
        runs = bool(manager) and (manager in commands or title.rpartition("-")[2] == manager)
    in_domain = any(
        managers.same_domain(domain, lease.obj.name.partition(".")[2])
        for lease in leases
        for domain in (wanted.domain, wanted.kind.group)
    )
    identified = bool(name) and (named or runs or signs)

    near = managers.words(title, account.namespace, account.name)
    locks = [lease.obj.name for lease in leases]
    texts = (*(workload.images if workload else ()), *locks)
    known_as = near | managers.words(*(text.split("/", 1)[-1] for text in texts))
    of_kind = managers.words(wanted.kind.kind, wanted.kind.group.partition(".")[0])
    of_group = managers.words(wanted.kind.group)
    # What the finalizer says beyond its kind tells the controllers of one kind apart.
    hints = managers.words(wanted.finalizer) - of_kind - of_group - {wanted.kind.kind.lower()}
    hinted = _shared(hints, known_as)
    close = _shared(of_kind, known_as)
    related = bool(close or in_domain or _shared(of_group | managers.words(name or ""), near))
    vendors = {managers.organisation(group) for group in groups if _is_vendors(group)}
    at_home = not wanted.is_own and managers.organisation(wanted.finalizer) in vendors

    front = managers.is_front(title) and not managers.is_front(manager)
    secondary = front or (managers.is_server(title) and not managers.is_server(manager))
    # It goes by another name than the one that wrote the finalizer.
    signatures = {writer for lease in leases for writer in lease.writers} or commands
    alien = bool(manager) and not (runs or signs) and _are_other_names(signatures, bool(name))
    keeps = bool(grant.status) or not wanted.has_status
    # A replica that runs would have taken its controller's Lease over.
    for_kind = _shared(managers.words(wanted.kind.kind), managers.words(*locks))
    leads = named or (signs and bool(name or in_domain or for_kind))
    passed_over = lease_left and bool(workload and workload.ready) and not leads
    # Another part of the product, run from the same image under an account made for the whole.
    role = managers.stem(title) != managers.dashed(title)
    part = bool(name) and managers.stem(manager) in title and not (named or signs or role)
    helper = part and not title.endswith(account.name)

    if front or passed_over or any(map(wanted.is_another_instance, leases)):
        possible = proven = False
    elif not grant.update:
        # A role that lets it read the kind and no more was written for another part.
        by_lease = not name and signs and in_domain and not groups
        possible = proven = bool(workload) and (named or by_lease or (identified and not mentioned))
    elif identified:
        elsewhere = secondary or (helper and managers.stem(manager) != managers.dashed(manager))
        possible = named or signs or not elsewhere
        proven = possible and not helper
    elif wanted.keeps_status and not keeps:
        possible = proven = False
    elif not specific:
        stranger = bool(vendors) and managers.organisation(wanted.finalizer) not in vendors
        proven = bool(workload) and signs and in_domain
        fits = (runs or signs or close or hinted) and not (alien or secondary or stranger or name)
        possible = proven or bool(workload and fits)
    elif wanted.is_own:
        sole = not grant.shared and grant.update == Reach.NAMED and keeps
        possible = not (alien and (grant.shared or not related)) and not (secondary and name)
        proven = possible and not (alien or helper) and (keeps or related)
        proven &= bool(
            (close and (signs or runs or not secondary))
            or (related and (not grant.shared or signs))
            or (sole and not name and not secondary)
        )
    else:
        # Many programs may write a built-in kind, or another project's.
        stranger = bool(vendors) and _is_vendors(wanted.domain) and not at_home
        proven = bool(hinted or at_home or in_domain) and not (alien or secondary)
        alike = runs or signs or (wanted.keeps_status and not name and grant.status > Reach.BLANKET)
        possible = proven or bool((alike or hinted or at_home) and not (stranger or alien))
        possible &= proven or bool(workload)
    return Suspect(
        account,
        workload,
        grant,
        possible,
        proven,
        identified,
        named,
        secondary,
        is_certain=identified and named and bool(signs or runs) and keeps,
        rank=(
            identified,
            hinted + at_home if specific or identified else 0,
            grant.narrowness,
            close + for_kind,
            2 * named + 2 * signs + runs + in_domain + related + role - 2 * secondary,
        ),
    )


def _shared(wanted: frozenset[str], known_as: frozenset[str]) -> int:
    """How many of these words it bears. A long one may be run together with another."""
    return sum(
        word in known_as or (len(word) > 4 and any(word in other for other in known_as))
        for word in wanted
    )


def _is_vendors(group: str) -> bool:
    return "." in group and is_custom(Kind(f"{group}/v1", "Any")) and "kubernetes.io" not in group


def _are_other_names(signatures: Collection[str], specific: bool) -> bool:
    """A program with a default name may still give its writes a name of their own."""
    known = [name for name in signatures if not managers.is_launcher(name)]
    return any(not (specific and managers.is_generic(name)) for name in known)
