"""Which controller a finalizer belongs to, and which names in a cluster are that controller's."""

from __future__ import annotations

import re
from datetime import datetime
from typing import NamedTuple

from finis import names
from finis._base.objects import Object
from finis._graph.fields import dig, entries, moment

# Tools that write what a person, a repository or a template tells them to. They release nothing.
_TOOLS = re.compile(
    r"kubectl([-.].*)?|oc|k9s|helm|terraform.*|pulumi.*|kapp|curl|mozilla|node-fetch|hashicorp"
    r"|before-first-apply|finis|kube-controller-manager|kube-apiserver|k3s"
)
# Controllers that apply others' manifests, and the domain of the finalizers that are their own.
_DEPLOYERS = {
    "argocd-controller": "argoproj.io",
    "argocd-application-controller": "argoproj.io",
    "helm-controller": "fluxcd.io",
    "kustomize-controller": "fluxcd.io",
}
# What scaffolding and client libraries call every program that does not name itself.
_GENERIC = re.compile(
    r"manager|controller|controller-manager|operator|main|app|server|unknown|kopf|go-http-client"
    r"|openapi-generator|python.*|fabric8.*|okhttp|kubernetes java client|unknown-manager|__debug.*"
)
_ROLES = r"(-(controller|manager|operator|leader|election|lock|lease))*"


class Author(NamedTuple):
    """`manager` is None where no controller can be named. `version` is the API version it uses."""

    manager: str | None
    evidence: str
    version: str | None = None
    wrote: datetime | None = None


def author(obj: Object, finalizer: str) -> Author:
    written = entries(obj, "metadata", "managedFields")
    adders = [
        entry
        for entry in written
        if dig(entry, "fieldsV1", "f:metadata", "f:finalizers", f'v:"{finalizer}"') is not None
    ]

    def named(manager: str, evidence: str, version: str | None = None) -> Author:
        times = (moment(e.get("time")) for e in written if e.get("manager") == manager)
        return Author(manager, evidence, version, max(filter(None, times), default=None))

    for prefix in (names.HOLD_FINALIZER, names.CHILDREN_FINALIZER):
        if finalizer.startswith(prefix):
            controller = finalizer.removeprefix(prefix)
            return named(controller, f'added by: the finis controller "{controller}"')
    for entry in adders:
        if _is_controller(manager := entry.get("manager") or "", finalizer):
            return named(manager, f'added by: field manager "{manager}"', entry.get("apiVersion"))
    added = "added by: nobody that managedFields records"
    if adders:
        added = f'added by: "{adders[0].get("manager")}", which is not its controller'
    # A finalizer that came with the manifest is still for whoever keeps the kind's status.
    if obj.kind.group and same_domain(obj.kind.group, domain(finalizer)):
        for entry in written:
            manager = entry.get("manager") or ""
            if entry.get("subresource") == "status" and _is_controller(manager, finalizer):
                evidence = f'{added}; the status is written by "{manager}"'
                return named(manager, evidence, entry.get("apiVersion"))
    return Author(None, added)


def _is_controller(manager: str, finalizer: str) -> bool:
    if not manager or _TOOLS.fullmatch(manager.lower()):
        return False
    return _DEPLOYERS.get(manager, "") in finalizer


def is_generic(manager: str) -> bool:
    return bool(_GENERIC.fullmatch(manager.lower()))


def domain(finalizer: str) -> str:
    return finalizer.partition("/")[0]


def same_domain(name: str, suffix: str) -> bool:
    return "." in suffix and f".{name}".endswith(f".{suffix}")


def is_named_for(name: str, manager: str) -> bool:
    """`prod-buckets` and `buckets-operator` are the controller `buckets`; `buckets-ui` is not."""
    # A release's prefix proves little before a plain word: `prod-postgres` may be a database.
    prefix = r"(.+[-/])?" if "-" in _dashed(manager) else r"(.+/)?"
    return bool(re.fullmatch(f"{prefix}{re.escape(_dashed(manager))}{_ROLES}", _dashed(name)))


def resembles(name: str, manager: str) -> bool:
    """Too little to call the controller alive, but enough not to call it gone."""
    stem = re.sub(f"{_ROLES}$", "", _dashed(manager), count=1)
    rest = _dashed(name).replace(stem, "", 1)
    roles = ("controller", "manager", "operator")
    return _dashed(manager) in _dashed(name) or (
        stem in _dashed(name) and any(role in rest for role in roles)
    )


def _dashed(name: str) -> str:
    return re.sub(r"[\s_.]", "-", name.lower())
