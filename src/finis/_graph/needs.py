"""What a controller's workload needs in order to finish a cleanup."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

from finis import kinds
from finis._base.kind import Kind
from finis._base.objects import Object, Ref
from finis._graph.fields import dig, entries
from finis._graph.inquiry import Inquiry, Listing
from finis._graph.rbac import rbac
from finis._graph.releasers import vantage
from finis._graph.workloads import account_of, pod_spec

HOOK_KINDS = (
    kinds.MutatingWebhookConfiguration,
    kinds.ValidatingWebhookConfiguration,
    kinds.APIService,
)


def needs(inquiry: Inquiry, workload: Object) -> tuple[Ref, ...]:
    """Its account and RBAC, what its Pods mount, and the Services and webhooks that it serves.

    They have no UID, and need not exist.
    """
    namespace, account = workload.namespace, account_of(workload)
    inquiry.need(Listing(kinds.Service, namespace), *map(Listing, HOOK_KINDS))
    found = [_ref(kinds.ServiceAccount, namespace, account.name)]
    roles = inquiry.once(rbac, vantage(inquiry, namespace))
    # What it reads through the API shows in no Pod.
    for kind, resource in ((kinds.Secret, "secrets"), (kinds.ConfigMap, "configmaps")):
        found += [_ref(kind, *place) for place in sorted(roles.named(account, resource))]
    for binding in roles.bindings(account):
        role = dig(binding, "roleRef")
        home = binding.namespace if role["kind"] == "Role" else None
        found += [binding.ref, Ref(kinds.Role.api_version, role["kind"], home, role["name"])]
    found += [_ref(kind, namespace, name) for kind, name in _mounted(pod_spec(workload)) if name]
    labels = (dig(workload, "spec", "template", "metadata", "labels") or workload.labels).items()
    services = inquiry.once(_services, namespace)
    for service, selector in (entry for label in labels for entry in services.get(label, ())):
        if selector.items() <= labels:
            found += [service.ref, *inquiry.once(_hooks).get((namespace, service.name), ())]
    return tuple(dict.fromkeys(ref._replace(uid=None) for ref in found))


def _ref(kind: Kind, namespace: str | None, name: str) -> Ref:
    return Ref(kind.api_version, kind.kind, namespace, name)


def _mounted(pod: dict[str, Any]) -> Iterator[tuple[Kind, str | None]]:
    yield from ((kinds.Secret, secret.get("name")) for secret in entries(pod, "imagePullSecrets"))
    for volume in entries(pod, "volumes"):
        yield kinds.PersistentVolumeClaim, dig(volume, "persistentVolumeClaim", "claimName")
        for source in (volume, *entries(volume, "projected", "sources")):
            yield kinds.Secret, dig(source, "secret", "secretName") or dig(source, "secret", "name")
            yield kinds.ConfigMap, dig(source, "configMap", "name")
    for container in (*entries(pod, "containers"), *entries(pod, "initContainers")):
        for source in entries(container, "envFrom"):
            yield kinds.Secret, dig(source, "secretRef", "name")
            yield kinds.ConfigMap, dig(source, "configMapRef", "name")
        for variable in entries(container, "env"):
            yield kinds.Secret, dig(variable, "valueFrom", "secretKeyRef", "name")
            yield kinds.ConfigMap, dig(variable, "valueFrom", "configMapKeyRef", "name")


def _services(
    inquiry: Inquiry, namespace: str | None
) -> dict[tuple[str, str], list[tuple[Object, dict[str, str]]]]:
    """Each Service and its selector, under one label that it selects by."""
    found: dict[tuple[str, str], list[tuple[Object, dict[str, str]]]] = {}
    for service in inquiry.ask(Listing(kinds.Service, namespace)).objects:
        if selector := dig(service, "spec", "selector"):
            found.setdefault(max(selector.items()), []).append((service, selector))
    return found


def _hooks(inquiry: Inquiry) -> dict[tuple[str | None, str], list[Ref]]:
    found: dict[tuple[str | None, str], list[Ref]] = {}
    for hook in (hook for kind in HOOK_KINDS for hook in inquiry.ask(Listing(kind)).objects):
        served = [dig(entry, "clientConfig", "service") for entry in entries(hook, "webhooks")]
        for service in filter(None, (dig(hook, "spec", "service"), *served)):
            found.setdefault((service["namespace"], service["name"]), []).append(hook.ref)
    return found
