"""Which controller a finalizer belongs to, and which names in a cluster are that controller's."""

from __future__ import annotations

import re
from datetime import datetime
from typing import Any, NamedTuple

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
    r"|webhook|provider|ansible-operator|helm-operator|vertx.*|kube-rs"
)
_LAUNCHERS = re.compile(r"(ba)?sh|env|tini|dumb-init|java|node|dotnet|python.*|finis|.*\.(sh|py)")
_ROLES = r"(-(controller|manager|operator|leader|election|lock|lease))*"

# The last word of a program that answers requests, and as a rule reconciles nothing.
_FRONT = re.compile(
    r"(.*-)?(webhooks?|admission|validator|(ca)?injector|ui|dashboard|console|frontend|exporter)"
)
_SERVER = re.compile(r"(.*-)?(server|apiserver|api|web|proxy|adapter|metrics|cli)")
_FILLER = frozenset(
    [
        "com",
        "org",
        "net",
        "dev",
        "app",
        "apps",
        "k8s",
        "kubernetes",
        "sigs",
        "github",
        "kube",
        "system",
        "finalizer",
        "finalizers",
        "finalize",
        "cleanup",
        "clean",
        "protection",
        "protect",
        "delete",
        "deletion",
        "resource",
        "resources",
        "controller",
        "manager",
        "operator",
        "service",
        "external",
        "custom",
        "the",
        "use",
    ]
)


class Author(NamedTuple):
    """`manager` is None where no controller can be named. `version` is the API version it uses."""

    manager: str | None
    evidence: str
    version: str | None = None
    wrote: datetime | None = None
    # Whether that manager also keeps the object's status.
    keeps_status: bool = False


def author(obj: Object, finalizer: str) -> Author:
    written = entries(obj, "metadata", "managedFields")
    adders = [
        entry
        for entry in written
        if dig(entry, "fieldsV1", "f:metadata", "f:finalizers", f'v:"{finalizer}"') is not None
    ]

    keepers = [
        entry
        for entry in written
        if entry.get("subresource") == "status" or dig(entry, "fieldsV1", "f:status") is not None
        if _is_controller(entry.get("manager") or "", finalizer)
    ]

    def named(manager: str, evidence: str, version: str | None = None) -> Author:
        times = (moment(e.get("time")) for e in written if e.get("manager") == manager)
        keeps = any(entry["manager"] == manager for entry in keepers)
        return Author(manager, evidence, version, max(filter(None, times), default=None), keeps)

    for prefix in (names.HOLD_FINALIZER, names.CHILDREN_FINALIZER, names.ONCE_FINALIZER):
        if finalizer.startswith(prefix):
            controller = finalizer.removeprefix(prefix)
            return named(controller, f'added by: the finis controller "{controller}"')
    keeper = keepers[0] if keepers and is_kinds_own(finalizer, obj.kind.group) else None
    for entry in adders:
        if _is_controller(manager := entry.get("manager") or "", finalizer):
            found = named(manager, f'added by: field manager "{manager}"', entry.get("apiVersion"))
            if found.keeps_status or not keeper or not _only_asks(entry):
                return found
    added = "added by: nobody that managedFields records"
    if adders:
        added = f'added by: "{adders[0].get("manager")}", which is not its controller'
    # A finalizer that came with the manifest is still for whoever keeps the kind's status.
    if keeper:
        evidence = f'{added}; the status is written by "{keeper["manager"]}"'
        return named(keeper["manager"], evidence, keeper.get("apiVersion"))
    return Author(None, added)


def _only_asks(entry: dict[str, Any]) -> bool:
    """Whether this writer made the object, or passes on what users ask for."""
    spec = dig(entry, "fieldsV1", "f:spec")
    made = isinstance(spec, dict) and ("." in spec or entry.get("operation") == "Apply")
    return made or is_front(entry["manager"]) or is_server(entry["manager"])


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


def organisation(name: str) -> str:
    """The part of a group, or of a finalizer's domain, that one project or vendor owns."""
    labels = domain(name).split(".")
    shared = ".".join(labels[-2:]) in ("k8s.io", "x-k8s.io", "kubernetes.io", "github.io")
    return ".".join(labels[-3 if shared else -2 :])


def is_kinds_own(finalizer: str, group: str) -> bool:
    """Whether the finalizer and the kind are of one project."""
    return "." in group and (
        same_domain(group, domain(finalizer)) or organisation(finalizer) == organisation(group)
    )


def is_front(name: str) -> bool:
    """A webhook or a user interface."""
    return bool(_FRONT.fullmatch(dashed(name)))


def is_server(name: str) -> bool:
    return bool(_SERVER.fullmatch(dashed(name)))


def words(*texts: str) -> frozenset[str]:
    """The words that could tell one product from another, in the singular."""
    found = (word for text in texts for word in re.split("[^a-z0-9]+", dashed(text)))
    return frozenset(w.removesuffix("s") for w in found if len(w) > 2 and w not in _FILLER)


def stem(name: str) -> str:
    """The name without the words for its role: `buckets` of `buckets-controller-manager`."""
    return re.sub(f"{_ROLES}$", "", dashed(name), count=1)


def is_part_of(name: str, manager: str) -> bool:
    """Whether the manager is this name with a vendor before it, or one of its loops after it."""
    name, manager = dashed(name), dashed(manager)
    return bool(words(name)) and (manager.endswith(f"-{name}") or manager.startswith(f"{name}-"))


def is_named_for(name: str, manager: str) -> bool:
    """`prod-buckets` and `buckets-operator` are the controller `buckets`; `buckets-ui` is not."""
    # A release's prefix proves little before a plain word: `prod-postgres` may be a database.
    prefix = r"(.+[-/])?" if "-" in dashed(manager) else r"(.+/)?"
    return bool(re.fullmatch(f"{prefix}{re.escape(dashed(manager))}{_ROLES}", dashed(name)))


def resembles(name: str, manager: str) -> bool:
    """Too little to call the controller alive, but enough not to call it gone."""
    rest = dashed(name).replace(stem(manager), "", 1)
    roles = ("controller", "manager", "operator")
    return dashed(manager) in dashed(name) or (
        stem(manager) in dashed(name) and any(role in rest for role in roles)
    )


def dashed(name: str) -> str:
    return re.sub(r"[\s_.]|(?<=[a-z])(?=[A-Z])|(?<=[A-Z])(?=[A-Z][a-z])", "-", name).lower()


def is_launcher(command: str) -> bool:
    """A shell, an interpreter or an init program, which says nothing of what it starts."""
    return bool(_LAUNCHERS.fullmatch(command))
