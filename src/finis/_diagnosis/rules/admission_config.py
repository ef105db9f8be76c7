"""Which admission webhooks and policies a write has to pass, going by their configuration."""

from __future__ import annotations

from typing import Any, NamedTuple

from finis import kinds
from finis._base.kind import Kind
from finis._base.objects import Object
from finis._base.selectors import Selector
from finis._graph.fields import dig, entries, is_a
from finis._graph.inquiry import Get, Inquiry, Listing

_GROUP = "admissionregistration.k8s.io"
_KINDS = (
    "MutatingWebhookConfiguration",
    "ValidatingWebhookConfiguration",
    "MutatingAdmissionPolicy",
    "ValidatingAdmissionPolicy",
)
_SLICES = Kind("discovery.k8s.io/v1", "EndpointSlice")


class Gate(NamedTuple):
    """One webhook of a configuration, or a policy, which has no `hook`.

    It is `unsure` where its selector could not be checked against the namespace.
    """

    config: Object
    hook: str
    spec: dict[str, Any]
    unsure: bool = False

    @property
    def is_always_called(self) -> bool:
        return bool(self.hook) and not (self.unsure or self.spec.get("matchConditions"))

    @property
    def key(self) -> str:
        return f"{self.config.uid}/{self.hook}"

    @property
    def fails_closed(self) -> bool:
        return bool(self.hook) and self.spec.get("failurePolicy") != "Ignore"

    @property
    def server(self) -> str:
        """The host and port that the API server calls, as its errors spell them."""
        if service := dig(self.spec, "clientConfig", "service"):
            return f"{service['name']}.{service['namespace']}.svc:{service.get('port', 443)}"
        return str(dig(self.spec, "clientConfig", "url") or "//").split("/")[2]


def all_gates(inquiry: Inquiry) -> tuple[list[Gate], bool]:
    """Those that can be read, and whether that is all of them."""
    served = inquiry.evidence.served
    questions = [Listing(served[_GROUP, k][0].kind) for k in _KINDS if (_GROUP, k) in served]
    inquiry.need(*questions)
    gates = []
    for question in questions:
        for config in inquiry.ask(question).objects:
            gates += [Gate(config, hook["name"], hook) for hook in entries(config, "webhooks")]
            if constraints := dig(config, "spec", "matchConstraints"):
                gates.append(Gate(config, "", constraints))
    return gates, not inquiry.unseen


def matching(inquiry: Inquiry, obj: Object, operation: str, subresource: str = "") -> list[Gate]:
    """The gates whose rules and selectors fit. Match conditions are for a dry run to settle."""
    gates = inquiry.once(_by_rules, obj.kind, operation, subresource)
    gates = [g for g in gates if Selector(g.spec.get("objectSelector")).matches(obj.labels)]
    if not any(gate.spec.get("namespaceSelector") for gate in gates):
        return gates
    namespace = obj if is_a(obj, kinds.Namespace) else None
    if obj.namespace:
        namespace = inquiry.ask(Get(kinds.Namespace, None, obj.namespace)).one
    if namespace is None:
        unsure = bool(obj.namespace)
        return [g._replace(unsure=unsure and bool(g.spec.get("namespaceSelector"))) for g in gates]
    return [g for g in gates if Selector(g.spec.get("namespaceSelector")).matches(namespace.labels)]


def _by_rules(inquiry: Inquiry, kind: Kind, operation: str, subresource: str) -> list[Gate]:
    # The server never lets a webhook guard the configuration of webhooks.
    if kind.group == _GROUP:
        return []
    versions = inquiry.evidence.versions(kind)
    plural = versions[0].plural
    wanted = {
        "operations": {operation},
        "apiGroups": {kind.group},
        "apiVersions": {resource.kind.version for resource in versions},
        "resources": {
            f"{name}{tail}"
            for name in (plural, "*")
            for tail in ("/*", f"/{subresource}" if subresource else "")
        },
    }
    for key in ("operations", "apiGroups", "apiVersions"):
        wanted[key].add("*")
    scopes = ("*", "Namespaced" if versions[0].namespaced else "Cluster")
    return [
        gate
        for gate in inquiry.once(all_gates)[0]
        if any(
            rule.get("scope", "*") in scopes
            and all(values.intersection(rule.get(key) or ()) for key, values in wanted.items())
            for rule in gate.spec.get("rules") or gate.spec.get("resourceRules") or ()
        )
    ]


def outage(inquiry: Inquiry, namespace: str, name: str) -> str:
    """Why no call to this Service can succeed, where that can be seen without making one."""
    service = inquiry.peek(Get(kinds.Service, namespace, name))
    if service.unseen or dig(service.one, "spec", "type") == "ExternalName":
        return ""
    if service.one is None:
        return f"its Service {namespace}/{name} does not exist"
    slices = inquiry.peek(Listing(_SLICES, namespace))
    ready = any(
        dig(endpoint, "conditions", "ready") is not False
        for piece in slices.objects
        if piece.labels.get("kubernetes.io/service-name") == name
        for endpoint in entries(piece, "endpoints")
    )
    return "" if ready or slices.unseen else f"its Service {namespace}/{name} has no ready endpoint"
