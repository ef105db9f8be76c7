"""The objects that install controllers in a cluster: CRDs, RBAC and a workload."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

from finis._base.errors import InputError
from finis._base.groups import is_custom
from finis._base.kind import Kind
from finis._loop.lease import LEASES
from finis._loop.loop import Loop
from finis._manifests.container import Container
from finis._manifests.crd import crd_for
from finis._manifests.permissions import Rule, is_cluster_scoped, kinds_of, rules_of

Manifest = dict[str, Any]

_RBAC = "rbac.authorization.k8s.io"
_PORT = 8080
# As in deploy/Dockerfile.
_USER = 65532


def defined_kinds(loops: Sequence[Loop], handled: Sequence[Kind] = ()) -> list[Kind]:
    """The kinds whose CRDs are ours to print: applied, one would replace someone else's schema.

    Where the author has marked none, they are the typed kinds in the groups of `handled`.
    """
    kinds = kinds_of(loops)
    if marked := [kind for kind in kinds if kind.crd and kind.crd.own]:
        return marked
    typed = [kind for kind in kinds if kind.spec and is_custom(kind)]
    groups = {kind.group for kind in typed if kind in handled}
    return [kind for kind in typed if kind.group in groups]


def crds_of(kinds: Sequence[Kind]) -> list[Manifest]:
    seen: dict[tuple[str, str], Kind] = {}
    for kind in kinds:
        if (other := seen.setdefault((kind.group, kind.kind), kind)) is not kind:
            raise InputError(
                f"{other} and {kind} are two versions of one kind, and a generated CRD has one: "
                "write that CRD yourself, and pass --no-crds"
            )
    return [crd_for(kind) for kind in kinds]


@dataclass(frozen=True)
class Install:
    name: str
    namespace: str
    image: str
    # The arguments of `finis`, before the flags that every controller command takes.
    arguments: Sequence[str]
    container: Container = field(default_factory=Container)
    # Whether it works in its own namespace alone.
    confined: bool = False
    shards: int | None = None
    # It reads every kind and writes nothing, so it needs no Lease and no second replica.
    observer: bool = False

    def namespace_object(self) -> Manifest:
        # No Pod Security label: children and hooks that are not so strict may run there too.
        return {"apiVersion": "v1", "kind": "Namespace", "metadata": {"name": self.namespace}}

    def rbac(self, loops: Sequence[Loop]) -> Iterator[Manifest]:
        cluster, local = rules_of(loops, confined=self.confined)
        yield self._head("v1", "ServiceAccount", self.name, self.namespace)
        # Outside its namespace, a name must not be another installation's, or `edit` or `view`.
        far_name = f"{self.namespace}:{self.name}"
        if not self.confined:
            # To wait for a copy that someone has started elsewhere with a plain `finis run`.
            cluster.append(_lease_rule("list"))
        if cluster:
            yield from self._role(far_name, None, cluster)
        yield from self._role(self.name, self.namespace, [*local, *self._lease_rules()])
        sends_events = any("events" in rule.get("resources", ()) for rule in local)
        if sends_events and any(is_cluster_scoped(kind) for loop in loops for kind in loop.kinds):
            # That is where Events about cluster-scoped objects are kept.
            events = {"apiGroups": [""], "resources": ["events"], "verbs": ["create"]}
            yield from self._role(far_name, "default", [events])

    def observer_rbac(self) -> Iterator[Manifest]:
        yield self._head("v1", "ServiceAccount", self.name, self.namespace)
        rules = [{"apiGroups": ["*"], "resources": ["*"], "verbs": ["get", "list"]}]
        if self.confined:
            yield from self._role(self.name, self.namespace, rules)
        else:
            yield from self._role(f"{self.namespace}:{self.name}", None, rules)

    def workload(self) -> Iterator[Manifest]:
        spec: Manifest = {
            "replicas": 1 if self.observer else self.shards or 2,
            "selector": {"matchLabels": self._labels()},
            "template": {"metadata": {"labels": self._labels()}, "spec": self._pod()},
        }
        if self.shards:
            ports = [{"name": "metrics", "port": _PORT}]
            headless = {"clusterIP": "None", "selector": self._labels(), "ports": ports}
            yield {**self._head("v1", "Service", self.name, self.namespace), "spec": headless}
            spec = {"serviceName": self.name, "podManagementPolicy": "Parallel", **spec}
        kind = "StatefulSet" if self.shards else "Deployment"
        yield {**self._head("apps/v1", kind, self.name, self.namespace), "spec": spec}

    def _lease_rules(self) -> list[Rule]:
        if self.shards:
            # By no name: while their number changes, the old shards still need their own Leases.
            return [_lease_rule("get", "list", "watch", "create", "update")]
        # RBAC cannot limit `create` to a name. The list is a look for shards' Leases.
        named = {**_lease_rule("get", "watch", "update"), "resourceNames": [self.name]}
        return [_lease_rule("list", "create"), named]

    def _role(self, name: str, namespace: str | None, rules: list[Rule]) -> Iterator[Manifest]:
        kind = "Role" if namespace else "ClusterRole"
        yield {**self._head(f"{_RBAC}/v1", kind, name, namespace), "rules": rules}
        yield {
            **self._head(f"{_RBAC}/v1", f"{kind}Binding", name, namespace),
            "roleRef": {"apiGroup": _RBAC, "kind": kind, "name": name},
            "subjects": [
                {"kind": "ServiceAccount", "name": self.name, "namespace": self.namespace}
            ],
        }

    def _pod(self) -> Manifest:
        apart = {
            "maxSkew": 1,
            "topologyKey": "kubernetes.io/hostname",
            "whenUnsatisfiable": "ScheduleAnyway",
            "labelSelector": {"matchLabels": self._labels()},
        }
        return {
            "serviceAccountName": self.name,
            "enableServiceLinks": False,
            "securityContext": {
                "runAsNonRoot": True,
                "runAsUser": _USER,
                "runAsGroup": _USER,
                "seccompProfile": {"type": "RuntimeDefault"},
            },
            "topologySpreadConstraints": [apart],
            "containers": [self._container()],
            "volumes": [{"name": "tmp", "emptyDir": {}}, *self.container.volumes()],
        }

    def _container(self) -> Manifest:
        # The kubelet expands $(NAME) in arguments.
        arguments = [argument.replace("$", "$$") for argument in self.arguments]
        arguments += [] if self.observer else ["--lease", self.name]
        arguments += ["--listen", f":{_PORT}", "--log-format", "json"]
        env: list[Manifest] = self.container.variables()
        whole = [{"secretRef": {"name": name}} for name in self.container.env_secrets]
        if self.confined:
            arguments += ["--namespace", self.namespace]
        if self.shards:
            arguments += ["--shard", f"$(SHARD)/{self.shards}"]
            ordinal = "metadata.labels['apps.kubernetes.io/pod-index']"
            env.append({"name": "SHARD", "valueFrom": {"fieldRef": {"fieldPath": ordinal}}})

        def probe(path: str, period: int, failures: int) -> Manifest:
            return {
                "httpGet": {"path": path, "port": "metrics"},
                "periodSeconds": period,
                "timeoutSeconds": 5,
                "failureThreshold": failures,
            }

        return {
            "name": "controller",
            "image": self.image,
            "command": ["finis"],
            "args": arguments,
            **({"env": env} if env else {}),
            **({"envFrom": whole} if whole else {}),
            "ports": [{"name": "metrics", "containerPort": _PORT}],
            "livenessProbe": probe("/healthz", 20, 6),
            "readinessProbe": probe("/readyz", 5, 3),
            "resources": self.container.resources(),
            "securityContext": {
                "allowPrivilegeEscalation": False,
                "readOnlyRootFilesystem": True,
                "capabilities": {"drop": ["ALL"]},
            },
            "terminationMessagePolicy": "FallbackToLogsOnError",
            "volumeMounts": [{"name": "tmp", "mountPath": "/tmp"}, *self.container.mounts()],
        }

    def _labels(self) -> dict[str, str]:
        # Its children may well carry its name, and must not match its selector.
        return {"app.kubernetes.io/name": self.name, "app.kubernetes.io/component": "controller"}

    def _head(self, api_version: str, kind: str, name: str, namespace: str | None) -> Manifest:
        where = {"namespace": namespace} if namespace else {}
        metadata = {"name": name, **where, "labels": self._labels()}
        return {"apiVersion": api_version, "kind": kind, "metadata": metadata}


def _lease_rule(*verbs: str) -> Rule:
    return {"apiGroups": [LEASES.kind.group], "resources": ["leases"], "verbs": list(verbs)}
