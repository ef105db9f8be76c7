"""APIs whose objects cannot be listed or deleted. One of them holds up every namespace."""

from __future__ import annotations

from finis import kinds
from finis._audit.result import Check, Finding
from finis._audit.rules.scope import Scope
from finis._base.groups import is_custom
from finis._base.objects import Object
from finis._base.resource import Resource
from finis._diagnosis.result import Blocker
from finis._diagnosis.rules import contents, conversion
from finis._diagnosis.rules.admission_config import outage
from finis._graph.fields import dig
from finis._graph.inquiry import Get, Inquiry, Listing, each


def unavailable(inquiry: Inquiry, scope: Scope) -> list[Finding]:
    return [
        _finding("api-unavailable", blocker, "the deletion of any namespace would hang")
        for blocker in inquiry.once(contents.unavailable_apis).blockers
    ]


def unconverted(inquiry: Inquiry, scope: Scope) -> list[Finding]:
    """CRDs with a converter that is down, or with objects stored in a version that they dropped."""
    failures = {
        resource: reason
        for resource, reason in scope.census.unseen
        if conversion.is_conversion_failure(reason)
    }
    found = each(
        lambda versions: _blockers(inquiry, scope, versions[0], failures.get(versions[0].name)),
        [
            versions
            for versions in inquiry.evidence.served.values()
            if versions and is_custom(versions[0].kind)
        ],
    )
    findings = [
        _finding(
            "stored-version" if blocker.cause == "stored-version" else "conversion-webhook",
            blocker,
            "deleting its objects, or a namespace that has one, would hang",
        )
        for blockers in found
        for blocker in blockers
    ]
    known = {finding.objects[0].name for finding in findings}
    crds = inquiry.ask(Listing(kinds.CustomResourceDefinition)).objects
    rest = [crd for crd in crds if crd.name not in known and not scope.namespace]
    return findings + [f for f in each(lambda crd: _in_waiting(inquiry, crd), rest) if f]


def _blockers(
    inquiry: Inquiry, scope: Scope, resource: Resource, failure: str | None
) -> tuple[Blocker, ...]:
    if failure:
        return conversion.blocked(inquiry, resource.kind, failure).blockers
    # The list may have needed no converter, where a write or another version does.
    ref = scope.census.by_kind.get(resource.kind)
    if ref is None:
        return ()
    versions = (other.kind.api_version for other in inquiry.evidence.versions(resource.kind))
    question = Get(resource.kind, ref.namespace, ref.name)
    return conversion.failing(inquiry, question, *versions).blockers


def _in_waiting(inquiry: Inquiry, crd: Object) -> Finding | None:
    """A converter that is down, though no object has needed it yet."""
    service = dig(crd, "spec", "conversion", "webhook", "clientConfig", "service")
    if not (service and dig(crd, "spec", "versions")[1:]):
        return None
    if not (why := inquiry.once(outage, service["namespace"], service["name"])):
        return None
    detail = f"its conversion webhook cannot be called: {why}"
    advice = "Bring the conversion webhook back; it is usually part of the kind's operator."
    return Finding("conversion-webhook", "warning", (crd.ref,), detail, advice=advice)


def _finding(check: Check, blocker: Blocker, effect: str) -> Finding:
    detail = f"{effect}: {blocker.detail}"
    return Finding(check, "error", (blocker.object,), detail, blocker.remedies, blocker.advice)
