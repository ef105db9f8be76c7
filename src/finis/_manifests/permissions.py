"""The RBAC rules that Loops need, worked out without a cluster."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import product
from typing import Any, NamedTuple

import msgspec

from finis._base.errors import InputError
from finis._base.groups import is_custom
from finis._base.kind import Kind
from finis._loop.loop import Loop
from finis._loop.record.entries import record_name, secret_names
from finis._manifests.crd import plural_of
from finis.kinds import Secret

Rule = dict[str, list[str]]

_READ = ("get", "list", "watch")
_VERBS = (*_READ, "create", "update", "patch", "delete")
# Kubernetes' own resources that have no namespace.
CLUSTER_SCOPED = frozenset(
    (
        *("apiservices", "certificatesigningrequests", "clusterrolebindings", "clusterroles"),
        *("clustertrustbundles", "componentstatuses", "csidrivers", "csinodes"),
        *("customresourcedefinitions", "deviceclasses", "flowschemas", "ingressclasses"),
        *("ipaddresses", "mutatingadmissionpolicies", "mutatingadmissionpolicybindings"),
        *("mutatingwebhookconfigurations", "namespaces", "nodes", "persistentvolumes"),
        *("priorityclasses", "prioritylevelconfigurations", "resourceslices", "runtimeclasses"),
        *("selfsubjectaccessreviews", "selfsubjectreviews", "selfsubjectrulesreviews"),
        *("servicecidrs", "storageclasses", "subjectaccessreviews", "tokenreviews"),
        *("validatingadmissionpolicies", "validatingadmissionpolicybindings"),
        *("validatingwebhookconfigurations", "volumeattachments", "volumeattributesclasses"),
    )
)


class _Declared(msgspec.Struct, forbid_unknown_fields=True, rename="camel"):
    """An entry of `rules`: a PolicyRule, or one that names a Kind in place of its resource."""

    verbs: list[str]
    kind: Any = None
    subresource: str = ""
    all_namespaces: bool = msgspec.field(default=False, name="all_namespaces")
    # For finis itself: in the namespace that it is installed in, and no other.
    home: bool = False
    api_groups: list[str] = []
    resources: list[str] = []
    resource_names: list[str] = []
    urls: list[str] = msgspec.field(default_factory=list, name="nonResourceURLs")


class _Target(NamedTuple):
    # Whether a Role in one namespace is too little.
    cluster_wide: bool
    # None for a URL that is no resource.
    group: str | None
    resource: str
    names: tuple[str, ...] = ()


def is_cluster_scoped(kind: Kind) -> bool:
    if is_custom(kind):
        return kind.crd is not None and not kind.crd.namespaced
    return plural_of(kind) in CLUSTER_SCOPED


def kinds_of(loops: Sequence[Loop]) -> list[Kind]:
    """Each kind that the Loops name, once, as the one of its declarations that says most."""
    named = [kind for loop in loops for kind in loop.kinds]
    named += [watch.kind for loop in loops for watch in loop.watches]
    named += [rule.kind for loop in loops for rule in _declared(loop) if rule.kind]
    best: dict[Kind, Kind] = {}
    for kind in sorted(named, key=_silence):
        best.setdefault(kind, kind)
    return list(best.values())


def _silence(kind: Kind) -> tuple[bool, ...]:
    return not (kind.crd and kind.crd.own), kind.crd is None, kind.spec is None


def rules_of(loops: Sequence[Loop], *, confined: bool) -> tuple[list[Rule], list[Rule]]:
    """Those for a ClusterRole and, if the Loops are `confined` to a namespace, those for a Role."""
    kinds = {kind: kind for kind in kinds_of(loops)}
    verbs: dict[_Target, set[str]] = {}
    for loop in loops:
        for rule in _declared(loop):
            for target in _targets(rule, kinds):
                wide = target.cluster_wide or rule.all_namespaces or not (confined or rule.home)
                verbs.setdefault(target._replace(cluster_wide=wide), set()).update(rule.verbs)
    cluster = _merged((target, used) for target, used in verbs.items() if target.cluster_wide)
    local = _merged((target, used) for target, used in verbs.items() if not target.cluster_wide)
    return cluster, local


def _declared(loop: Loop) -> Iterator[_Declared]:
    for kind in loop.kinds:
        yield _Declared(list(_READ), kind)
    for watch in loop.watches:
        yield _Declared(list(_READ), watch.kind, all_namespaces=watch.all_namespaces)
    if loop.cleanup:
        # Never `create`, which RBAC cannot limit to a name: the manifests bring them, empty.
        young, orphans = secret_names(record_name(loop.name))
        yield _Declared(["get", "update"], Secret, resource_names=young + orphans, home=True)
    for given in loop.rules:
        try:
            rule = msgspec.convert(given, _Declared)
        except msgspec.ValidationError as error:
            raise InputError(f"{loop.name}: the rule {given!r} is malformed: {error}") from None
        named = isinstance(rule.kind, Kind) or (
            rule.kind is None and (rule.urls or (rule.api_groups and rule.resources))
        )
        if not (named and rule.verbs):
            raise InputError(
                f"{loop.name}: the rule {given!r} needs verbs, and either kind (a finis.Kind) or "
                "both apiGroups and resources"
            )
        yield rule


def _targets(rule: _Declared, kinds: Mapping[Kind, Kind]) -> Iterator[_Target]:
    names = tuple(rule.resource_names)
    if rule.kind:
        kind = kinds[rule.kind]
        resource = "/".join(filter(None, (plural_of(kind), rule.subresource)))
        yield _Target(is_cluster_scoped(kind), kind.group, resource, names)
    custom = {(kind.group, plural_of(kind)) for kind in kinds if is_cluster_scoped(kind)}
    for group, resource in product(rule.api_groups, rule.resources):
        plural = resource.partition("/")[0]
        yield _Target(plural in CLUSTER_SCOPED or (group, plural) in custom, group, resource, names)
    for url in rule.urls:
        yield _Target(True, None, url)


def _merged(grants: Iterable[tuple[_Target, set[str]]]) -> list[Rule]:
    """One rule for the resources of a group that have the same verbs, which widens nothing."""
    rules: dict[object, Rule] = {}
    for target, used in sorted(grants, key=lambda grant: (grant[0].group or "", grant[0].resource)):
        verbs = [verb for verb in _VERBS if verb in used] + sorted(used.difference(_VERBS))
        rule = rules.setdefault((target.group, target.names, tuple(verbs)), {})
        if target.group is None:
            rule.setdefault("nonResourceURLs", []).append(target.resource)
        else:
            rule["apiGroups"] = [target.group]
            rule.setdefault("resources", []).append(target.resource)
        if target.names:
            rule["resourceNames"] = list(target.names)
        rule["verbs"] = verbs
    return list(rules.values())
