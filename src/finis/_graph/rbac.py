"""Which service accounts RBAC lets update a kind, indexed once for a whole cluster."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from enum import IntEnum
from typing import Any, NamedTuple

from finis import kinds
from finis._base.objects import Object
from finis._graph.fields import dig, entries
from finis._graph.inquiry import Inquiry, visible

RBAC_KINDS = (kinds.ClusterRole, kinds.ClusterRoleBinding, kinds.Role, kinds.RoleBinding)
_WRITE = frozenset(("*", "update", "patch"))
_USER = "system:serviceaccount:"
_GROUP = "system:serviceaccounts"


class Account(NamedTuple):
    """A service account. In a binding to a group, an empty part stands for all."""

    namespace: str
    name: str

    def __str__(self) -> str:
        return f"ServiceAccount {self.namespace}/{self.name}"


class Reach(IntEnum):
    """How narrowly a rule names a resource. The narrower, the more it says about its holder."""

    NONE = 0
    BLANKET = 1
    GROUP = 2
    NAMED = 3


class Grant(NamedTuple):
    """What one account may do to one kind. `shared` is a role that other accounts have too."""

    update: Reach = Reach.NONE
    status: Reach = Reach.NONE
    finalizers: Reach = Reach.NONE
    shared: bool = True

    @property
    def narrowness(self) -> tuple[int, ...]:
        return (
            self.status > Reach.BLANKET,
            self.update > Reach.BLANKET,
            self.status == Reach.NAMED,
            self.finalizers == Reach.NAMED,
            self.update,
        )

    def merged(self, other: Grant) -> Grant:
        own = any(not g.shared and g.update > Reach.BLANKET for g in (self, other))
        return Grant(
            max(self.update, other.update),
            max(self.status, other.status),
            max(self.finalizers, other.finalizers),
            not own,
        )


_RoleKey = tuple[str | None, str]
Grants = dict[Account, Grant]


class Rbac:
    """`whole` is false where some roles or bindings could not be read."""

    def __init__(self, objects: Iterable[Object], whole: bool) -> None:
        self.whole = whole
        self._rules: dict[str, list[tuple[_RoleKey, dict[str, Any]]]] = {}
        self._roles: dict[_RoleKey, list[dict[str, Any]]] = {}
        self._stock: set[_RoleKey] = set()
        self._bound: dict[_RoleKey, list[tuple[str | None, list[Account]]]] = {}
        self._bindings: dict[Account, list[tuple[Object, _RoleKey]]] = {}
        self._grants: dict[tuple[str, str], dict[str | None, Grants]] = {}
        for obj in objects:
            if obj.kind in (kinds.Role, kinds.ClusterRole):
                self._add_role(obj)
            # Those of kube-controller-manager's loops, which no workload runs.
            elif not obj.name.startswith("system:controller:"):
                self._add_binding(obj)

    def _add_role(self, role: Object) -> None:
        key = (role.namespace, role.name)
        # `admin` and `edit` name every kind, by aggregation.
        if role.labels.get("kubernetes.io/bootstrapping") == "rbac-defaults":
            self._stock.add(key)
        self._roles[key] = entries(role, "rules")
        for rule in self._roles[key]:
            for group in rule.get("apiGroups") or ():
                self._rules.setdefault(group, []).append((key, rule))

    def _add_binding(self, binding: Object) -> None:
        role = dig(binding, "roleRef") or {}
        key = (binding.namespace if role.get("kind") == "Role" else None, role.get("name", ""))
        accounts = list(_accounts(binding))
        self._bound.setdefault(key, []).append((binding.namespace, accounts))
        for account in accounts:
            self._bindings.setdefault(account, []).append((binding, key))

    def bindings(self, account: Account) -> list[Object]:
        return [binding for binding, _ in self._bindings.get(account, ())]

    def groups(self, account: Account) -> set[str]:
        """The API groups in which it may update something."""
        roles = {key for _, key in self._bindings.get(account, ())}
        return {
            group
            for key in roles - self._stock
            for rule in self._roles.get(key, ())
            if not _WRITE.isdisjoint(rule.get("verbs") or ())
            for group in rule.get("apiGroups") or ()
        }

    def resources(self, account: Account) -> set[tuple[str, str]]:
        """The groups and resources, or `*`, to which its own roles give it any right."""
        return {
            (group, resource)
            for _, key in self._bindings.get(account, ())
            for rule in self._roles.get(key, ())
            for group in rule.get("apiGroups") or ()
            for resource in rule.get("resources") or ()
        }

    def named(self, account: Account, resource: str) -> set[tuple[str, str]]:
        """The namespaces and names of the objects of a core resource that its roles single out."""
        return {
            (binding.namespace or account.namespace, name)
            for binding, key in self._bindings.get(account, ())
            for rule in self._roles.get(key, ())
            if resource in (rule.get("resources") or ()) and "" in (rule.get("apiGroups") or ())
            for name in rule.get("resourceNames") or ()
        }

    def grants(self, group: str, plural: str) -> dict[str | None, Grants]:
        """The accounts whose rules mention a kind, by namespace; None is the whole cluster."""
        if (group, plural) not in self._grants:
            roles: dict[_RoleKey, Grant] = {}
            for named in (group, "*"):
                for key, rule in self._rules.get(named, ()):
                    if grant := _read(rule, plural, named == "*" or key in self._stock):
                        roles[key] = grant.merged(roles.get(key, grant))
            places: dict[str | None, Grants] = {}
            for key, grant in roles.items():
                for namespace, accounts in self._bound.get(key, ()):
                    found = places.setdefault(namespace, {})
                    given = grant._replace(shared=len(accounts) > 1)
                    for account in accounts:
                        found[account] = given.merged(found.get(account, given))
            self._grants[group, plural] = places
        return self._grants[group, plural]

    def grant(self, account: Account, group: str, plural: str, namespace: str | None) -> Grant:
        places = self.grants(group, plural)
        found = Grant()
        for place in (places.get(None, {}), places.get(namespace, {})):
            found = found.merged(place.get(account, Grant()))
            for crowd in (Account(account.namespace, ""), Account("", "")):
                if given := place.get(crowd):
                    blanket = (min(reach, Reach.BLANKET) for reach in given[:2])
                    found = found.merged(Grant(next(blanket), next(blanket)))
        return found


def rbac(inquiry: Inquiry, namespace: str | None) -> Rbac:
    """For `Inquiry.once`. `namespace` is where to look if the cluster cannot be read whole."""
    return Rbac(*visible(inquiry, RBAC_KINDS, namespace))


def _read(rule: dict[str, Any], plural: str, blanket: bool) -> Grant | None:
    """None if the rule is not about this kind. A right to read it gives an empty grant."""
    resources = rule.get("resources") or ()
    writes = not _WRITE.isdisjoint(rule.get("verbs") or ())

    def reach(subresource: str) -> Reach:
        if f"{plural}{subresource}" in resources:
            # A right to a few objects by name is a user's of the kind, not its controller's.
            return Reach.BLANKET if blanket or rule.get("resourceNames") else Reach.NAMED
        if "*" in resources or f"*{subresource}" in resources:
            return Reach.BLANKET if blanket else Reach.GROUP
        return Reach.NONE

    found = Grant(reach(""), reach("/status"), reach("/finalizers"))
    if writes and any(found[:3]):
        return found
    return Grant() if found.update == Reach.NAMED else None


def _accounts(binding: Object) -> Iterator[Account]:
    for subject in entries(binding, "subjects"):
        kind, name = subject.get("kind"), subject.get("name", "")
        if kind == "ServiceAccount":
            yield Account(subject.get("namespace") or binding.namespace or "", name)
        elif kind == "User" and name.startswith(_USER):
            yield Account(*name.removeprefix(_USER).partition(":")[::2])
        elif kind == "Group" and name in (_GROUP, "system:authenticated"):
            yield Account("", "")
        elif kind == "Group" and name.startswith(f"{_GROUP}:"):
            yield Account(name.removeprefix(f"{_GROUP}:"), "")
