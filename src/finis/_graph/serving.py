"""Who is left behind, and will get stuck, when a delete removes the controller that serves them."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

from finis._base.builtin import foreign_finalizers
from finis._base.kind import Kind
from finis._base.objects import Object
from finis._graph import managers
from finis._graph.fields import dig, entries


class Grant(NamedTuple):
    """An RBAC rule, and the namespace in which it holds; None is all."""

    rule: Mapping[str, Any]
    namespace: str | None


def bindings_of(workload: Object, bindings: Iterable[Object]) -> list[Object]:
    """The role bindings that name the workload's service account."""
    pod = dig(workload, "spec", "template", "spec") or dig(workload, "spec") or {}
    account = ("ServiceAccount", workload.namespace, pod.get("serviceAccountName") or "default")
    return [
        binding
        for binding in bindings
        for subject in binding.get("subjects") or ()
        if (subject["kind"], subject.get("namespace") or binding.namespace, subject["name"])
        == account
    ]


def served_by(
    workload: Object, grants: Sequence[Grant], held: Iterable[Object], plurals: Mapping[Kind, str]
) -> list[Object]:
    """The held objects that wait for this workload, as far as names and rights show.

    `plurals` has the custom kinds. Many programs may write built-in ones, so there only the name
    of the finalizer's author counts.
    """

    def serves(obj: Object, finalizer: str) -> bool:
        manager = managers.author(obj, finalizer).manager
        if manager and not managers.is_generic(manager) and _is_called(workload.name, manager):
            return True
        plural = plurals.get(obj.kind)
        return plural is not None and any(_lets_release(grant, obj, plural) for grant in grants)

    return [obj for obj in held if any(serves(obj, name) for name in foreign_finalizers(obj))]


def _is_called(name: str, manager: str) -> bool:
    # `buckets-ui` resembles the manager `buckets`, but only a name with a role in it counts.
    role = any(word in name for word in ("controller", "manager", "operator"))
    return managers.is_named_for(name, manager) or (role and managers.resembles(name, manager))


def _lets_release(grant: Grant, obj: Object, plural: str) -> bool:
    rule = grant.rule
    return (
        grant.namespace in (None, obj.namespace)
        # A right to every group is an administrator's, and says nothing of this kind.
        and obj.kind.group in rule.get("apiGroups", ())
        and not {"*", plural, f"{plural}/finalizers"}.isdisjoint(rule.get("resources", ()))
        and not {"*", "update", "patch"}.isdisjoint(rule.get("verbs", ()))
    )


def services_needed(hook: Object) -> set[tuple[str, str]]:
    """The Services, as namespace and name, without which requests through this hook fail."""
    strict = (w for w in entries(hook, "webhooks") if w.get("failurePolicy") != "Ignore")
    services = [dig(hook, "spec", "service"), *(dig(w, "clientConfig", "service") for w in strict)]
    return {(service["namespace"], service["name"]) for service in services if service}
