"""Which workload runs each cleanup, and what that workload needs."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from functools import cache
from typing import NamedTuple

from finis import kinds
from finis._base.objects import Object, Ref
from finis._deletion.rules.cascade import cleanups
from finis._graph.fields import dig, entries
from finis._graph.inquiry import Inquiry, Listing, each
from finis._graph.needs import needs
from finis._graph.rbac import Account, Rbac, Reach, rbac
from finis._graph.releasers import Releaser, releaser, vantage
from finis._graph.workloads import account_of


class Controllers(NamedTuple):
    """`releasers` is by UID and finalizer, and `needs` by the UID of a workload.

    `blind` is true where finis may not read all workloads and RBAC. `provisioners` are the
    workloads that go, and that may be the ones to delete a volume that has no finalizer of theirs.
    """

    releasers: dict[tuple[str, str], Releaser]
    needs: dict[str, list[Ref]]
    blind: bool
    provisioners: Sequence[Object] = ()


def controllers(
    inquiry: Inquiry, going: Sequence[Object], staying: Sequence[Object], crds: Sequence[Object]
) -> Controllers:
    """Needs are read only for the controllers of what is going. `crds` are those that go."""
    accounts = cache(account_of)
    pairs = [(obj, name) for obj in (*going, *staying) for name in cleanups(obj)]
    # The first asks for the cluster's workloads and RBAC, so that the rest need not each do so.
    releaser(inquiry, *pairs[0])
    found = each(lambda pair: releaser(inquiry, *pair), pairs)
    releasers = {(obj.uid, name): one for (obj, name), one in zip(pairs, found, strict=True)}
    answers = {id(r): r for obj in going for r in (releasers[obj.uid, n] for n in cleanups(obj))}
    workloads = {obj.uid: obj for one in answers.values() for obj in one.candidates}

    def is_granted(workload: Object, resource: str, namespace: str | None) -> bool:
        plural, _, group = resource.partition(".")
        roles = inquiry.once(rbac, vantage(inquiry, workload.namespace))
        return roles.grant(accounts(workload), group, plural, namespace).update > Reach.BLANKET

    # An administrator's rights alone do not make a workload the controller of all that stays.
    for obj in staying:
        resource = "".join(version.name for version in inquiry.evidence.versions(obj.kind)[:1])
        for name in cleanups(obj):
            one = releasers[obj.uid, name]
            if not one.workload and not any(
                is_granted(workload, resource, obj.namespace) for workload in one.candidates
            ):
                del releasers[obj.uid, name]

    def needed(workload: Object) -> list[Ref]:
        # A controller that starts again without a kind that it watches does not get to clean up.
        watched = [crd.ref for crd in crds if is_granted(workload, crd.name, workload.namespace)]
        return [*needs(inquiry, workload), *watched]

    all_needs = dict(zip(workloads, each(needed, workloads.values()), strict=True))
    return Controllers(releasers, all_needs, vantage(inquiry, "any") is not None)


def provisioners(inquiry: Inquiry, accounts: Mapping[str, Account]) -> list[str]:
    """The keys of the accounts with a rule to delete volumes. A right to everything is no sign."""
    questions = Listing(kinds.ClusterRole), Listing(kinds.ClusterRoleBinding)
    inquiry.need(*questions)
    roles, bindings = (inquiry.peek(question).objects for question in questions)
    able = {
        role.name
        for role in roles
        for rule in entries(role, "rules")
        if "persistentvolumes" in (rule.get("resources") or ())
        and {"*", "delete"} & set(rule.get("verbs") or ())
    }
    bound = Rbac((obj for obj in bindings if dig(obj, "roleRef", "name") in able), False)
    return [key for key, account in accounts.items() if bound.bindings(account)]
