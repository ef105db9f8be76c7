"""The controllers under test: how to run each, what it promises, and what it keeps outside."""

import re
from contextlib import AsyncExitStack
from pathlib import Path
from typing import Any

from aiohttp import web

from bench.chaos.plan import FOREIGN, Life, Part
from bench.chaos.record import History, Record
from finis._manifests.crd import crd_for
from finis.controllers import metacontroller, topic
from tests.topic.pubsub import PROJECT, LocalPubSub

Json = dict[str, Any]
STALE = "other.example.com/stale"
DRAIN = "example.com/drain"


class Target:
    kind: str
    # The finalizer with which the controller holds an object.
    finalizer = ""
    # Where its one child is, with a place for the namespace.
    children = ""
    shards = 1

    def __init__(self, part: Part, folder: Path) -> None:
        self.name, self.plant, self.folder = part.name, part.plant, folder / part.name
        self.api_version = f"{self.name}.example.com/v1"
        self.plural = f"{self.kind.lower()}s"
        # Only one of the planted bugs needs a standby to show.
        self.replicas = max(self.shards, 2 if part.plant in ("", "no-lease") else 1)
        self.folder.mkdir()

    async def open(self, stack: AsyncExitStack) -> None:
        """Start whatever it calls outside the cluster."""

    def path(self, namespace: str) -> str:
        return f"/apis/{self.api_version}/namespaces/{namespace}/{self.plural}"

    def crds(self) -> list[Json]:
        return [_crd(self.api_version, self.kind)]

    def installs(self) -> list[tuple[str, Json]]:
        """Paths and manifests to create once the CRDs are served."""
        return []

    def furniture(self, namespace: str) -> list[tuple[str, Json]]:
        """The same, for each new namespace."""
        return []

    def arguments(self) -> list[str]:
        raise NotImplementedError

    def environment(self) -> dict[str, str]:
        return {}

    def manifest(self, life: Life) -> Json:
        return {"metadata": {"finalizers": []}, "spec": {"region": "first"}}

    def edit(self, obj: History) -> Json:
        """A merge patch."""
        return {"spec": {"region": f"after-{obj.last.revision}"}}

    def settled(self, obj: History, record: Record) -> bool:
        """Whether the controller has done all that the object's last state asks for."""
        observed = obj.body.get("status", {}).get("observedGeneration")
        return (
            self.finalizer in obj.last.finalizers
            and observed == obj.body["metadata"]["generation"]
            and any(not c.gone and self.fits(c, obj) for c in record.children[obj.uid])
            and self.exists(obj)
        )

    def fits(self, child: History, obj: History) -> bool:
        return child.body.get("data", {}).get("region") == obj.body["spec"]["region"]

    def exists(self, obj: History) -> bool:
        """Whether the thing outside the cluster that the object stands for exists."""
        return False

    def left_behind(self, objects: list[History]) -> list[History]:
        return list(filter(self.exists, objects))


class Buckets(Target):
    kind, finalizer, children = "Bucket", "example.com/storage", "/api/v1/namespaces/{}/configmaps"

    def arguments(self) -> list[str]:
        return ["run", "bench.chaos.replica:buckets"]

    def environment(self) -> dict[str, str]:
        root = str(self.folder / "outside")
        return {"BUCKETS_ROOT": root, "CHAOS_PART": self.name, "CHAOS_PLANT": self.plant}

    def exists(self, obj: History) -> bool:
        return (self.folder / "outside" / f"{obj.name}-{obj.uid}").exists()


class Sharded(Buckets):
    shards = 3


class Sweep(Target):
    """Objects are born with a stale finalizer, and each edit puts it back."""

    kind = "Relic"

    def arguments(self) -> list[str]:
        return [
            *("sweep", f"relics.{self.name}.example.com", "-A", "--watch", "--yes"),
            *("--prefix", "other.example.com/", "--keep", FOREIGN),
            *("--journal", str(self.folder / "journal")),
        ]

    def manifest(self, life: Life) -> Json:
        return {"metadata": {"finalizers": [STALE]}}

    def edit(self, obj: History) -> Json:
        finalizers = list(dict.fromkeys([STALE, *obj.last.finalizers]))
        return {"metadata": {"resourceVersion": str(obj.last.revision), "finalizers": finalizers}}

    def settled(self, obj: History, record: Record) -> bool:
        return STALE not in obj.last.finalizers

    def left_behind(self, objects: list[History]) -> list[History]:
        """Without a line in the journal, nobody can find what a swept finalizer guarded."""
        journal = self.folder / "journal"
        text = journal.read_text() if journal.exists() else ""
        noted = set(re.findall(r'"uid": ?"([^"]+)"', text))
        return [obj for obj in objects if obj.losses(STALE) and obj.uid not in noted]


class Release(Target):
    """The workload plays the operator, and gives a parent its children once it is held."""

    kind, finalizer = "Database", "finis.dev/release-children"

    def arguments(self) -> list[str]:
        return [
            *("release", f"databases.{self.name}.example.com", "--child", "configmaps"),
            *("--finalizer", DRAIN, "--match-label", "database"),
        ]

    def settled(self, obj: History, record: Record) -> bool:
        return self.finalizer in obj.last.finalizers


class Metacontroller(Target):
    """A CompositeController whose hooks keep a set of UIDs."""

    kind, children = "Crew", Buckets.children
    finalizer = "metacontroller.io/compositecontroller-crews"

    async def open(self, stack: AsyncExitStack) -> None:
        self._outside: set[str] = set()
        runner = web.ServerRunner(web.Server(self._hook, access_log=None), shutdown_timeout=1)
        await runner.setup()
        stack.push_async_callback(runner.cleanup)
        await web.TCPSite(runner, "127.0.0.1", 0).start()
        self._url = f"http://127.0.0.1:{runner.addresses[0][1]}/"

    def crds(self) -> list[Json]:
        return [*super().crds(), *metacontroller.crds()]

    def installs(self) -> list[tuple[str, Json]]:
        api, hook = "metacontroller.k8s.io/v1alpha1", {"webhook": {"url": self._url}}
        parents = {"apiVersion": self.api_version, "resource": self.plural}
        children = {"apiVersion": "v1", "resource": "configmaps"}
        spec = {
            "generateSelector": True,
            "parentResource": {**parents, "labelSelector": {"matchLabels": {"scope": "in"}}},
            "childResources": [{**children, "updateStrategy": {"method": "InPlace"}}],
            "hooks": {"sync": hook, "finalize": hook},
        }
        head = {"apiVersion": api, "kind": "CompositeController", "metadata": {"name": "crews"}}
        return [(f"/apis/{api}/compositecontrollers", {**head, "spec": spec})]

    def arguments(self) -> list[str]:
        return ["metacontroller"]

    def exists(self, obj: History) -> bool:
        return obj.uid in self._outside

    async def _hook(self, request: web.BaseRequest) -> web.Response:
        try:
            asked = await request.json()
        except ConnectionError:
            return web.Response(status=400)
        parent = asked["parent"]
        if asked["finalizing"]:
            self._outside.discard(parent["metadata"]["uid"])
            return web.json_response({"finalized": not any(asked["children"].values())})
        self._outside.add(parent["metadata"]["uid"])
        child = {"apiVersion": "v1", "kind": "ConfigMap", "data": parent["spec"]}
        child["metadata"] = {"name": f"{parent['metadata']['name']}-roster"}
        return web.json_response({"children": [child], "status": {}})


class Topic(Target):
    """With a key in a Secret, which the controller holds. Knative's CRD stands in for Knative."""

    kind, finalizer = "Topic", "pubsub.cloud.run/topic-cleanup"
    children = "/apis/serving.knative.dev/v1/namespaces/{}/services"

    async def open(self, stack: AsyncExitStack) -> None:
        self.api_version = topic.Topic.api_version
        self._pubsub = stack.enter_context(LocalPubSub())

    def crds(self) -> list[Json]:
        return [crd_for(topic.Topic), _crd("serving.knative.dev/v1", "Service")]

    def furniture(self, namespace: str) -> list[tuple[str, Json]]:
        key = {"key.json": self._pubsub.key()}
        secret = {"metadata": {"name": "google-cloud-key"}, "stringData": key}
        return [(f"/api/v1/namespaces/{namespace}/secrets", secret)]

    def arguments(self) -> list[str]:
        return ["topic", "--publisher-image", "finis:publisher"]

    def environment(self) -> dict[str, str]:
        return self._pubsub.environment()

    def manifest(self, life: Life) -> Json:
        spec = {"topic": life.id, "project": PROJECT, "propagationPolicy": "CreateDelete"}
        return {"metadata": {"finalizers": []}, "spec": spec}

    def edit(self, obj: History) -> Json:
        # What matters in a Topic's spec is immutable.
        return {"metadata": {"annotations": {"edited": str(obj.last.revision)}}}

    def fits(self, child: History, obj: History) -> bool:
        return True

    def exists(self, obj: History) -> bool:
        return f"projects/{PROJECT}/topics/{obj.body['spec']['topic']}" in self._pubsub.topics


TARGETS = {t.__name__.lower(): t for t in (Buckets, Sharded, Sweep, Release, Metacontroller, Topic)}


def _crd(api_version: str, kind: str) -> Json:
    (group, version), plural = api_version.split("/"), f"{kind.lower()}s"
    schema = {"openAPIV3Schema": {"type": "object", "x-kubernetes-preserve-unknown-fields": True}}
    served = {"name": version, "served": True, "storage": True, "schema": schema}
    return {
        "apiVersion": "apiextensions.k8s.io/v1",
        "kind": "CustomResourceDefinition",
        "metadata": {"name": f"{plural}.{group}"},
        "spec": {
            "group": group,
            "scope": "Namespaced",
            "names": {"kind": kind, "plural": plural},
            "versions": [{**served, "subresources": {"status": {}}}],
        },
    }
