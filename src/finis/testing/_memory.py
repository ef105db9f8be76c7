"""A `World` made of dicts, which meets a handler's needs as the runtime would."""

from __future__ import annotations

import builtins
import time
import uuid
from collections.abc import Iterable, Mapping
from typing import TYPE_CHECKING, Any, NoReturn, cast

import msgspec

from finis._base.errors import InputError
from finis._base.kind import Kind, kind_of
from finis._base.objects import Object
from finis._controller.controller import Controller
from finis._controller.declare import as_json
from finis._controller.jobs import record_run
from finis._controller.needs import (
    Create,
    Delete,
    Hold,
    Need,
    Place,
    Query,
    Record,
    RecordJob,
    SaveStatus,
    Staged,
)
from finis._controller.related import place_of
from finis._controller.rules.children import Child, desired, made_by
from finis._controller.rules.jobs import ending
from finis._controller.rules.records import read_record, record_text
from finis._manifests.permissions import is_cluster_scoped
from finis.kinds import Job
from finis.names import HOLD_FINALIZER, HOLDS_ANNOTATION

if TYPE_CHECKING:
    from finis._client.client import Client
    from finis._client.sync import SyncClient

Manifest = Mapping[str, Any]


class MemoryWorld:
    def __init__(
        self,
        controller: Controller,
        obj: Manifest,
        existing: Iterable[Manifest],
        unserved: Iterable[Kind],
        kube: Any,
    ) -> None:
        self._controller = controller
        self._unserved = set(unserved)
        self._kube = kube
        kind = controller.kind
        body = {"apiVersion": kind.api_version, "kind": kind.kind, **obj}
        if kind_of(body) != kind:
            raise InputError(f"{controller.name} handles {kind}, not {kind_of(body)}")
        self.obj = self._stored(body, kind, "default")
        self.objects: dict[Place, Object] = {}
        self.deleted: builtins.list[Object] = []
        for manifest in existing:
            self._put(self._stored(manifest, kind_of(manifest), self.obj.namespace or "default"))

    @property
    def kube(self) -> Client:
        return cast("Client", self._kube or _no_client("kube"))

    @property
    def sync_kube(self) -> SyncClient:
        return cast("SyncClient", self._kube or _no_client("sync_kube"))

    def namespaced(self, kind: Kind) -> bool | None:
        return None if kind in self._unserved else self._is_namespaced(kind)

    def child(self, place: Place) -> Object | None:
        return self.objects.get(place)

    def made(self, kind: Kind) -> builtins.list[Object]:
        name, uid = self._controller.name, self.obj.uid
        return [o for o in self.objects.values() if o.kind == kind and made_by(o, name, uid)]

    confirmed = made

    def get(self, place: Place, *, metadata_only: bool) -> Object | None:
        return self.objects.get(place)

    def list(self, query: Query) -> builtins.list[Object]:
        return [
            obj
            for obj in self.objects.values()
            if obj.kind == query.kind
            and query.namespace in (None, obj.namespace)
            and query.selector.matches(obj.labels)
        ]

    def meet(self, need: Need, staged: Staged) -> None:
        name = self._controller.name
        match need:
            case Create():
                self.apply(need.child)
            case Delete():
                self.delete(need.children)
            case Record():
                text = record_text(self.obj, need.change(read_record(self.obj, need.annotation)))
                kept = {**self.obj.annotations, need.annotation: text}
                self.obj = changed(self.obj, annotations={k: v for k, v in kept.items() if v})
            case RecordJob():
                failure = ending(need.job) or ""
                failures = need.run.failures + 1 if failure else 0
                run = msgspec.structs.replace(
                    need.run,
                    job=need.job.uid,
                    ended=time.time(),
                    failures=failures,
                    message=failure,
                )
                self.meet(record_run(name, need.name, run), staged)
            case Hold():
                target = need.target
                self._put(changed(target, finalizers=[*target.finalizers, HOLD_FINALIZER + name]))
                entry = {target.uid: list(target.ref[:4])}
                self.meet(Record(HOLDS_ANNOTATION + name, lambda held: {**held, **entry}), staged)
            case SaveStatus():
                self.store_status(staged)

    def store_status(self, staged: Staged) -> None:
        if staged.status is not None:
            body = {**self.obj.to_dict(), "status": as_json(staged.status, "the status")}
            self.obj = Object.from_dict(body, self.obj.kind)

    def apply(self, child: Child) -> None:
        found = self.objects.get(Place(child.kind, child.namespace, child.name))
        if found and child.once is True:
            return
        manifest = desired(child, self.obj, self._controller.name, found)
        if found:
            manifest["metadata"]["uid"] = found.uid
            manifest |= {"status": found.status} if found.status else {}
        elif child.kind == Job:
            # A retry has its predecessor's name, and is told from it by the UID.
            manifest["metadata"]["uid"] = str(uuid.uuid4())
        self._put(self._stored(manifest, child.kind, child.namespace))

    def delete(self, children: Iterable[Object]) -> None:
        for child in children:
            self.deleted.append(child)
            if child.finalizers:
                self._put(deleting(child))
            else:
                del self.objects[place_of(child)]

    def _is_namespaced(self, kind: Kind) -> bool:
        declared = (self._controller.kind, *self._controller.owns, *self._controller.reads)
        return not is_cluster_scoped(next((known for known in declared if known == kind), kind))

    def _stored(self, manifest: Manifest, kind: Kind, namespace: str | None) -> Object:
        """The object with what a server would add. The UID is the same from call to call."""
        metadata = dict(manifest.get("metadata") or {})
        if not metadata.get("name"):
            raise InputError(f"the {kind.kind} needs a metadata.name")
        if self._is_namespaced(kind):
            metadata.setdefault("namespace", namespace)
        identity = f"{kind}/{metadata.get('namespace')}/{metadata['name']}"
        uid = str(uuid.uuid5(uuid.NAMESPACE_URL, identity))
        added = {"uid": uid, "generation": 1, "resourceVersion": "1", "creationTimestamp": _now()}
        body = as_json({**manifest, "metadata": {**added, **metadata}}, f"the {kind.kind}")
        try:
            return Object.from_dict(body, kind)
        except msgspec.ValidationError as error:
            raise InputError(f"{kind.kind} {metadata['name']} is malformed: {error}") from None

    def _put(self, obj: Object) -> None:
        self.objects[place_of(obj)] = obj


def changed(obj: Object, **metadata: object) -> Object:
    body = obj.to_dict()
    body["metadata"] |= metadata
    return Object.from_dict(body, obj.kind)


def deleting(obj: Object) -> Object:
    return obj if obj.deleting else changed(obj, deletionTimestamp=_now())


def _now() -> str:
    return time.strftime("%Y-%m-%dT%H:%M:%SZ", time.gmtime())


def _no_client(attribute: str) -> NoReturn:
    raise InputError(f"the handler uses ctx.{attribute}, and there is no cluster: pass kube=")
