"""One audit: a scan of every object's metadata, and then the checks."""

from __future__ import annotations

from datetime import timedelta

from finis._audit.result import Audit
from finis._audit.rules import apis, finalizers, gates, owners, protections, stuck, volumes
from finis._audit.rules.census import Census
from finis._audit.rules.scope import Scope
from finis._base.errors import InputError, NotFound
from finis._base.objects import Object
from finis._diagnosis.fetch import scan_any_version, settle
from finis._diagnosis.why import namespace_state
from finis._graph.inquiry import Evidence, Inquiry, each
from finis._kube.api import Api
from finis._kube.scan import scannable

_CHECKS = (
    stuck.check,
    finalizers.check,
    gates.check,
    apis.unavailable,
    apis.unconverted,
    volumes.check,
    owners.check,
    protections.check,
)


async def audit(api: Api, namespace: str | None, older_than: timedelta) -> Audit:
    """Audit one namespace and what would hold up its deletion, or with None the whole cluster."""
    if older_than < timedelta():
        raise InputError("older_than is negative")
    # A misspelt name must not pass for a namespace in which nothing is wrong.
    missing = namespace and await namespace_state(api, namespace) == "missing"
    census = Census(await settle(api, lambda evidence: gates.breakable(Inquiry(evidence))))

    def take(obj: Object) -> bool:
        census.take(obj)
        return False

    resources, broken = await scannable(api, namespaced_only=namespace is not None)
    census.unseen = [*broken, *await scan_any_version(api, resources, namespace, take)]
    if missing and not census.by_uid:
        raise NotFound(f"audit namespace {namespace}", code=404, message="it does not exist")
    return await settle(
        api, lambda evidence: _judge(evidence, Scope(census, namespace, older_than))
    )


def _judge(evidence: Evidence, scope: Scope) -> Audit:
    inquiry = Inquiry(evidence)
    found = each(lambda check: inquiry.once(check, scope), _CHECKS)
    findings = sorted((one for some in found for one in some), key=lambda f: f.severity != "error")
    unseen = {entry.resource: entry for entry in (*inquiry.unseen, *scope.census.unseen)}
    overdue = inquiry.once(stuck.diagnoses, scope)
    return Audit(tuple(findings), tuple(sorted(unseen.values())), tuple(overdue))
