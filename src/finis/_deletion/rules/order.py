"""The order of a teardown: whatever a cleanup may need outlives the object that waits for it."""

from __future__ import annotations

import re
from collections.abc import Iterable, Mapping, Sequence
from enum import IntEnum

from finis import kinds
from finis._base.builtin import foreign_finalizers
from finis._base.groups import is_custom
from finis._base.kind import Kind
from finis._base.objects import Object


class _Stage(IntEnum):
    CUSTOM = 0  # custom objects that wait for a cleanup
    HELD = 1  # built-in objects that do
    SUPPORT = 2  # other custom objects, and credentials that wait for a cleanup
    # Before the workloads that serve them: a webhook without a server rejects the later deletes.
    HOOKS = 3
    WORKLOADS = 4
    REST = 5
    CONTAINERS = 6


class _Kinds:
    """A set of kinds, in any version."""

    def __init__(self, *members: Kind) -> None:
        self._members = {(kind.group, kind.kind) for kind in members}

    def __contains__(self, obj: Object) -> bool:
        return (obj.kind.group, obj.kind.kind) in self._members


NAMESPACES = _Kinds(kinds.Namespace)
CRDS = _Kinds(kinds.CustomResourceDefinition)
CONTAINERS = _Kinds(kinds.Namespace, kinds.CustomResourceDefinition)
WORKLOADS = _Kinds(
    *(kinds.Deployment, kinds.StatefulSet, kinds.DaemonSet, kinds.ReplicaSet, kinds.Pod),
    *(kinds.Job, kinds.CronJob, Kind("v1", "ReplicationController")),
)
HOOK_KINDS = (
    kinds.MutatingWebhookConfiguration,
    kinds.ValidatingWebhookConfiguration,
    kinds.APIService,
)
_HOOKS = _Kinds(*HOOK_KINDS)
_RBAC = _Kinds(kinds.Role, kinds.RoleBinding, kinds.ClusterRole, kinds.ClusterRoleBinding)
_CREDENTIALS = _Kinds(kinds.Secret, kinds.ServiceAccount)
_STORAGE = _Kinds(kinds.PersistentVolumeClaim, kinds.PersistentVolume)
_CONTROLLER_NAME = re.compile("operator|controller|manager|provisioner|webhook|csi")


def waves(named: Sequence[Object], contents: Iterable[Object] = ()) -> list[list[Object]]:
    """What to delete, in groups that are each gone before the next is touched.

    Every named object is in one wave. `contents` is what the named namespaces and CRDs would take
    with them; of those, only the ones that must go while their controller still runs are included.
    """
    teardown = _Teardown(named, contents)
    stages = {obj.uid: teardown.stage(obj) for obj in named}
    for obj in teardown.unnamed():
        # From the hooks on, the order no longer matters to a cleanup: its container takes the rest.
        if (stage := teardown.stage(obj)) < _Stage.HOOKS:
            stages[obj.uid] = stage
    grouped: dict[_Stage, list[Object]] = {}
    for uid, stage in stages.items():
        grouped.setdefault(stage, []).append(teardown.doomed[uid])
    return [grouped[stage] for stage in sorted(grouped)]


def may_wait_for_later(obj: Object) -> bool:
    """Whether the next wave must not wait for this: a claim stays until its Pods have gone."""
    return obj in _STORAGE and not foreign_finalizers(obj)


def looks_like_controller(obj: Object) -> bool:
    return obj in WORKLOADS and bool(
        _CONTROLLER_NAME.search(obj.name) or "control-plane" in obj.labels
    )


class _Teardown:
    def __init__(self, named: Sequence[Object], contents: Iterable[Object]) -> None:
        self.doomed = {obj.uid: obj for obj in (*contents, *named)}
        self._named = {obj.uid for obj in named}
        self._namespaces = {obj.name for obj in named if obj in NAMESPACES}
        self._roots = {uid: _root(obj, self.doomed) for uid, obj in self.doomed.items()}
        held = [obj for obj in self.doomed.values() if foreign_finalizers(obj)]
        # A managed object that is deleted alone comes back, so its root goes in its place.
        self._held = {obj.uid for obj in held} | {self._roots[obj.uid].uid for obj in held}
        self._held_groups = {obj.kind.group for obj in held if is_custom(obj.kind)}
        self._held_storage = any(obj in _STORAGE for obj in held)
        self._controllers = {
            self._roots[uid].uid for uid, obj in self.doomed.items() if looks_like_controller(obj)
        }
        self._has_workloads = any(obj in WORKLOADS for obj in self.doomed.values())
        self._has_custom = any(is_custom(obj.kind) for obj in self.doomed.values())
        self._one_kind = len({obj.kind for obj in self.doomed.values()}) == 1

    def unnamed(self) -> Iterable[Object]:
        """The contents that might have to go ahead of their container."""
        for uid, obj in self.doomed.items():
            if uid in self._named or self._roots[uid] is not obj:
                continue
            if (
                uid in self._held
                or self._frees_storage(obj)
                or (not obj.owners and obj.kind.group in self._held_groups)
            ):
                yield obj

    def stage(self, obj: Object) -> _Stage:
        own, root = self._own_stage(obj), self._roots[obj.uid]
        if root is obj or obj in CONTAINERS:
            return own
        # A child stays for as long as its parent's cleanup runs.
        after = self._own_stage(root) + bool(foreign_finalizers(root))
        return max(own, _Stage(min(after, _Stage.CONTAINERS)))

    def _own_stage(self, obj: Object) -> _Stage:
        held = obj.uid in self._held
        if obj in CONTAINERS:
            return _Stage.CONTAINERS
        if obj in _HOOKS:
            return _Stage.HOOKS
        if is_custom(obj.kind):
            # One that runs a controller, as an installer's does, outlives its objects.
            if obj.uid in self._controllers:
                return _Stage.SUPPORT
            # Within a group, a cleanup often waits for the objects that use its own to be deleted.
            early = held or obj.kind.group in self._held_groups
            return _Stage.CUSTOM if early else _Stage.SUPPORT
        if obj.uid in self._controllers:
            return _Stage.WORKLOADS
        if self._frees_storage(obj):
            return _Stage.SUPPORT
        if obj in WORKLOADS:
            return _Stage.HELD if held else _Stage.WORKLOADS
        if (obj in _CREDENTIALS or obj in _RBAC) and not self._one_kind:
            if held:
                return _Stage.SUPPORT
            # The user's own right to delete a namespace may come from a binding in it.
            if obj in _RBAC and obj.namespace in self._namespaces:
                return _Stage.CONTAINERS
            if self._held or self._has_custom:
                return _Stage.REST
        # With no controller or custom cleanup in sight, there is nothing for it to outlive.
        if held or not (self._has_workloads or self._held_groups):
            return _Stage.HELD if self._held else _Stage.SUPPORT
        return _Stage.REST

    def _frees_storage(self, obj: Object) -> bool:
        """A volume's cleanup starts only once its claim, and the Pods that mount it, have gone."""
        return self._held_storage and (obj in _STORAGE or obj in WORKLOADS)


def _root(obj: Object, doomed: Mapping[str, Object]) -> Object:
    """The topmost of the doomed objects that manage `obj`, or `obj` itself."""
    seen, current = {obj.uid}, obj
    while current.controller and (parent := doomed.get(current.controller.uid)):
        if parent in CONTAINERS:
            break
        if parent.uid in seen:
            return obj
        seen.add(parent.uid)
        current = parent
    return current
