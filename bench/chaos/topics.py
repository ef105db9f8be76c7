"""The Topic controller's targets, with a local Pub/Sub server."""

import asyncio
from contextlib import AsyncExitStack
from typing import Any

from bench.chaos.admin import Admin
from bench.chaos.plan import Life
from bench.chaos.record import History, Record
from bench.chaos.targets import Json, Target, crd
from finis._manifests.crd import crd_for
from finis.controllers import topic
from tests.topic.pubsub import PROJECT, LocalPubSub

_RUNNING = "chaos.example.com/running"
_POD_SECONDS = 0.1


class Topic(Target):
    """With a key in a Secret, which the controller holds. Knative's CRD stands in for Knative."""

    kind, finalizer = "Topic", "pubsub.cloud.run/topic-cleanup"
    child_kind, program = "Service", "topic"

    async def open(self, stack: AsyncExitStack, admin: Admin, record: Record) -> None:
        self.api_version = topic.Topic.api_version
        self._pubsub = stack.enter_context(LocalPubSub())

    def outage(self, late: bool) -> Any:
        # The server has no fault that comes after the effect. 0 hangs up.
        return self._pubsub.fail(0 if late else 503)

    def crds(self) -> list[Json]:
        return [crd_for(topic.Topic), crd("serving.knative.dev/v1", "Service")]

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
        return _topic(obj.body["spec"]["topic"]) in self._pubsub.topics


class Jobs(Topic):
    """`--ops jobs`. Kubernetes makes the Jobs' Pods, and this plays their kubelet."""

    outage = Target.outage

    async def open(self, stack: AsyncExitStack, admin: Admin, record: Record) -> None:
        await super().open(stack, admin, record)
        pods = await stack.enter_async_context(asyncio.TaskGroup())

        def begin(obj: History) -> None:
            if obj.kind == "Pod":
                pods.create_task(self._run(obj, admin))

        record.listeners.append(begin)
        stack.callback(record.listeners.remove, begin)

    def manifest(self, life: Life) -> Json:
        manifest = super().manifest(life)
        # Not the name of a topic of the other part's, which would count as sharing it.
        manifest["spec"]["topic"] += "-by-job"
        return manifest

    def arguments(self) -> list[str]:
        jobs = ["--ops", "jobs", "--job-image", "finis:job", "--allow-delete-in-process"]
        return [*super().arguments(), *jobs]

    async def _run(self, pod: History, admin: Admin) -> None:
        """As on a node, a Pod that has begun outlasts its deletion until it has stopped."""
        [container] = pod.body["spec"]["containers"]
        env = {variable["name"]: variable["value"] for variable in container["env"]}
        claim = {"metadata": {"finalizers": [_RUNNING]}}
        if await admin.send("PATCH", pod.path, claim, expect=(404, 422), strategic=True) != 200:
            return
        await asyncio.sleep(_POD_SECONDS)
        if not (failed := self._fails(late=False)):
            topics = self._pubsub.topics
            act = topics.discard if env["ACTION"] == "delete" else topics.add
            act(_topic(env["PUBSUB_TOPIC_ID"]))
            failed = self._fails(late=True)
        status = {"status": {"phase": "Failed" if failed else "Succeeded"}}
        await admin.send("PATCH", f"{pod.path}/status", status, expect=(404, 422))
        stopped = {"metadata": {"$deleteFromPrimitiveList/finalizers": [_RUNNING]}}
        await admin.send("PATCH", pod.path, stopped, expect=(404,), strategic=True)


def _topic(id: str) -> str:
    return f"projects/{PROJECT}/topics/{id}"
