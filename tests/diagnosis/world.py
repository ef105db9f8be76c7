"""Evidence written by hand, for the rules alone."""

import itertools
from datetime import UTC, datetime, timedelta

from finis import kinds
from finis._base.kind import Kind
from finis._base.objects import Object
from finis._base.resource import Resource, Unseen
from finis._base.text import plural
from finis._diagnosis.rules.decide import decide
from finis._graph.fields import trim
from finis._graph.inquiry import Answer, DryRun, Evidence, Get, Missing, Scan, Terminating

NOW = datetime(2030, 1, 1, tzinfo=UTC)
Bucket = Kind("example.com/v1", "Bucket")
Slice = Kind("discovery.k8s.io/v1", "EndpointSlice")
DeviceClaim = Kind("resource.k8s.io/v1", "ResourceClaim")
Attributes = Kind("storage.k8s.io/v1", "VolumeAttributesClass")
Attachment = Kind("storage.k8s.io/v1", "VolumeAttachment")
FINALIZER = "example.com/empty"
CLUSTER_SCOPED = {
    *(kinds.Namespace, kinds.Node, kinds.PersistentVolume, kinds.APIService, Attributes),
    *(kinds.CustomResourceDefinition, kinds.ValidatingWebhookConfiguration, kinds.ClusterRole),
    *(kinds.ClusterRoleBinding, Attachment),
}
KINDS = {kind for kind in vars(kinds).values() if isinstance(kind, Kind)}
KINDS |= {Bucket, Slice, DeviceClaim, Attributes, Attachment}


def ago(seconds):
    return (NOW - timedelta(seconds=seconds)).isoformat()


def added_by(manager, finalizer=FINALIZER, when=9000):
    owned = {"f:metadata": {"f:finalizers": {f'v:"{finalizer}"': {}}}}
    return [{"manager": manager, "time": ago(when), "fieldsV1": owned}]


def owner(uid, block=True):
    ref = {"apiVersion": "v1", "kind": "ConfigMap", "name": uid, "uid": uid}
    return {**ref, "blockOwnerDeletion": block}


class World:
    """`forbidden` kinds can be read only in the namespace `shop`; `refusal` answers dry runs."""

    def __init__(self):
        self.objects = []
        self.forbidden = set()
        self.refusal = ""
        self.flags = ()
        self.broken = ()
        self.kinds = {kind: kind not in CLUSTER_SCOPED for kind in KINDS}
        self._uids = itertools.count()

    def add(self, kind, name, *, namespace="shop", deleted=None, meta=None, **body):
        metadata = {"name": name, "uid": f"uid-{next(self._uids)}", "creationTimestamp": ago(9000)}
        if self.kinds.setdefault(kind, namespace is not None):
            metadata["namespace"] = namespace
        if deleted is not None:
            metadata["deletionTimestamp"] = ago(deleted)
        obj = Object.from_dict({"metadata": {**metadata, **(meta or {})}, **body}, kind)
        self.objects.append(obj)
        return obj

    def bucket(self, manager="bucket-operator", name="logs", finalizer=FINALIZER, **body):
        meta = {"finalizers": [finalizer], "managedFields": added_by(manager, finalizer)}
        body = {"deleted": 600, **body, "meta": {**meta, **body.get("meta", {})}}
        return self.add(Bucket, name, **body)

    def why(self, target):
        return self.settle(lambda evidence: decide(evidence, [getattr(target, "ref", target)])[0])

    def settle(self, rule):
        status = frozenset({"status"})
        served = {
            (kind.group, kind.kind): [
                Resource(kind, plural(kind.kind.lower()), namespaced, subresources=status)
            ]
            for kind, namespaced in self.kinds.items()
        }
        evidence = Evidence(NOW, served, self.broken, self.flags)
        while True:
            try:
                return rule(evidence)
            except Missing as missing:
                assert not set(missing.questions) & set(evidence.answers)
                evidence.answers.update((q, self._answer(q)) for q in missing.questions)

    def _answer(self, question):
        if isinstance(question, DryRun):
            return Answer(unseen=[Unseen("dry run", self.refusal)] if self.refusal else ())
        found = [obj for obj in self.objects if question.namespace in (None, obj.namespace)]
        if isinstance(question, Terminating):
            return Answer([trim(obj) for obj in found if obj.deleting])
        if isinstance(question, Scan):
            return Answer([trim(obj) for obj in found])
        if question.kind in self.forbidden and question.namespace != "shop":
            return Answer(unseen=[Unseen(question.kind.kind, "it is forbidden: User")])
        name = question.name if isinstance(question, Get) else None
        found = [o for o in found if o.kind == question.kind and name in (None, o.name)]
        if question.kind == kinds.Namespace and name and not found:
            return Answer([Object.from_dict({"metadata": {"name": name}}, kinds.Namespace)])
        return Answer(list(filter(None, map(trim if name else question.keep, found))))


def causes(diagnosis):
    return sorted((blocker.object.name, blocker.cause) for blocker in diagnosis.blockers)
